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


def starter(
    fn: Callable[..., Any] | None,
    args: Sequence[Sequence[Any]] | None,
    kwargs: Sequence[Mapping[str, Any]] | None,
    workers: int,
) -> Callable[..., None] | None:
    """What each worker calls first, with its id."""
    _checks.function("worker_init_fn", fn, optional=True)
    for name, entries, kind in (("args", args, list | tuple), ("kwargs", kwargs, Mapping)):
        if entries is not None and fn is None:
            raise ValueError(f"worker_init_{name} has no effect without a worker_init_fn.")
        if entries is not None and workers:
            if len(entries) != workers or not all(isinstance(e, kind) for e in entries):
                raise ValueError(
                    f"worker_init_{name} needs one {'tuple' if name == 'args' else 'dict'} for "
                    f"each of the {workers} workers, but is {entries!r:.80}."
                )
    if fn is None or not workers:
        return None
    warned: dict[str, object] = {}

    def start(number: int, first: int = 0) -> None:
        worker, before = first + number, _global_generators()
        fn(worker, *(args[worker] if args else ()), **(kwargs[worker] if kwargs else {}))
        after = _global_generators()
        names = [name for name in after if after[name] not in (None, before.get(name, after[name]))]
        if names and warned.setdefault("by", names) is names:
            warnings.warn(
                f"worker_init_fn reseeded {' and '.join(names)}. Workers are threads, so they "
                "share that global generator with each other and with your program. Draw from "
                "the rng that `transform` is given, or keep a generator in a threading.local.",
                RuntimeWarning,
                stacklevel=1,
            )

    return start


def _global_generators() -> dict[str, Any]:
    """For each, a value that changes when it is seeded, or None if it has been drawn from."""
    numpy: Any = np.random.get_state(legacy=False)["state"]
    *words, position = random.getstate()[1]
    found = {
        "np.random": numpy["key"].tobytes() if numpy.get("pos") == _JUST_SEEDED else None,
        "random": words if position == _JUST_SEEDED else None,
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.initial_seed()
    return found
