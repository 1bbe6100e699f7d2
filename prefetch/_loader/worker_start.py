"""Calls a `DataLoader`'s `worker_init_fn`."""

import random
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prefetch import _checks

# Where a Mersenne Twister stands straight after it is seeded.
_JUST_SEEDED = 624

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


class ThreadStart(WorkerStart):
    """Warns of a function that was written for processes, which each have their own generators."""

    def __init__(self, fn: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        super().__init__(fn, args, kwargs)
        self._unsaid = [True]  # Whoever pops this, which is atomic, gives the warning.

    def __call__(self, number: int, first: int = 0) -> None:
        before = _global_generators()
        super().__call__(number, first)
        reseeded = [
            name
            for name, state in _global_generators().items()
            if state is not None and state != before.get(name, state)
        ]
        if reseeded and self._is_first_to_say():
            warnings.warn(
                f"worker_init_fn reseeded {' and '.join(reseeded)}. Workers are threads, so they "
                "share that global generator with each other and with your program. Draw from "
                "the rng that `transform` is given, keep a generator in a threading.local, or "
                "pass processes=True.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _is_first_to_say(self) -> bool:
        try:
            return self._unsaid.pop()
        except IndexError:
            return False


def check(fn: object, args: Args, kwargs: Kwargs, workers: int | None) -> None:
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


def _global_generators() -> dict[str, Any]:
    """For each, a value that changes when it is seeded, or None if it has been drawn from."""
    found: dict[str, Any] = {"np.random": None, "random": None}
    numpy: Any = np.random.get_state(legacy=False)["state"]
    if numpy.get("pos") == _JUST_SEEDED:
        found["np.random"] = numpy["key"].tobytes()
    *words, position = random.getstate()[1]
    if position == _JUST_SEEDED:
        found["random"] = words
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.initial_seed()
    return found
