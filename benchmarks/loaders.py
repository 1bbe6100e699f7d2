"""Each library's `Processes`, by name, a check of what a loader delivers, and its memory."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
import psutil

import prefetch
from benchmarks import data, devices, peers
from benchmarks.harness import OURS

PEERS = ("torch", "grain")
NOT_PERSISTENT = "prefetch, not persistent"
DEFAULTS = "prefetch, default arguments"
THREADS = "prefetch, threads"


class Loader(Protocol):
    def epoch(self) -> Iterable[Any]: ...

    def for_ever(self) -> Iterable[Any]: ...


class Ours:
    def __init__(self, dataset: data.Dataset, size: int, workers: int, **options: Any) -> None:
        if not workers:
            options = {}
        self._loader = prefetch.DataLoader(
            dataset, size, True, seed=0, num_workers=workers, **options
        )
        self._epoch = self._loader.shard().prefetch_to_device()

    def epoch(self) -> Iterable[Any]:
        return self._epoch

    def for_ever(self) -> Iterable[Any]:
        return self._loader.repeat().shard().prefetch_to_device()


def named(name: str) -> Callable[[data.Dataset, int, int], Loader]:
    """What makes a loader from a dataset, a batch size and a number of workers."""
    if name == OURS:
        return functools.partial(Ours, processes=True, persistent_workers=True)
    if name == NOT_PERSISTENT:
        return functools.partial(Ours, processes=True)
    if name == DEFAULTS:
        return Ours
    if name == THREADS:
        return functools.partial(Ours, processes=False)
    return peers.module(name).Processes


def check(batch: Any, dataset: data.Dataset, size: int) -> None:
    """Each example is labelled with its index, so it can be compared with the dataset's own."""
    delivered = {int(index): values for values, index in devices.examples(batch)}
    assert len(delivered) == size
    for index, values in delivered.items():
        np.testing.assert_array_equal(values, dataset[index][0])


def proportional_megabytes() -> float:
    """Of this process and all below it. A page that several share is counted once."""
    process = psutil.Process()
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = each.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total / 1e6
