"""Calls a `DataLoader`'s `worker_init_fn`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prefetch import _checks

Args = Sequence[Sequence[Any]] | None
Kwargs = Sequence[Mapping[str, Any]] | None


class WorkerStart:
    """What each worker calls first, with its id."""

    def __init__(self, fn: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        self.worker_init_fn = fn
        self.worker_init_args = args
        self.worker_init_kwargs = kwargs

    def __call__(self, number: int, first: int = 0) -> None:
        worker = first + number
        args = self.worker_init_args[worker] if self.worker_init_args else ()
        kwargs = self.worker_init_kwargs[worker] if self.worker_init_kwargs else {}
        self.worker_init_fn(worker, *args, **kwargs)


def check_worker_init(fn: object, args: Args, kwargs: Kwargs, workers: int | None) -> None:
    """`workers` is None for "auto"."""
    _checks.function("worker_init_fn", fn, optional=True)
    _check_entries("worker_init_args", args, "tuple", list | tuple, fn, workers)
    _check_entries("worker_init_kwargs", kwargs, "dict", Mapping, fn, workers)


def _check_entries(
    name: str, entries: Sequence[Any] | None, entry: str, kind: Any, fn: object, workers: int | None
) -> None:
    if entries is None:
        return
    if fn is None:
        raise ValueError(f"{name} has no effect without a worker_init_fn.")
    if workers is None:
        raise ValueError(f'{name} needs a fixed number of workers, not "auto". Pass that number.')
    if workers and (len(entries) != workers or not all(isinstance(e, kind) for e in entries)):
        raise ValueError(
            f"{name} needs one {entry} for each of the {workers} workers, but is {entries!r:.80}."
        )
