"""Eight worker processes over 1.28 million paths and labels. Each turn is a new process."""

import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from benchmarks import devices, harness, loaders, peers, remote
from benchmarks.harness import OURS, Column, Figures, Settings, Workload

_VERY_FIRST = Column("Very first batch, ms", more_is_better=False)
_LATER = Column("A later epoch's first, ms", more_is_better=False)
_MEMORY = Column("Memory at the end of an epoch, MB more", more_is_better=False)
_RATE = Column("Examples a second", more_is_better=True)
_SIZE = 256
_LATER_EPOCHS = 3


class Runner(NamedTuple):
    library: str
    persistent: bool


def workloads(settings: Settings) -> Iterator[Workload]:
    if importlib.util.find_spec("torch") is None:
        return
    for persistent in (False,) if settings.smoke else (False, True):
        yield Workload(
            "1.28 million paths" + (", persistent workers" if persistent else ""),
            [_VERY_FIRST, _LATER, _MEMORY, _RATE],
            ours={OURS: Runner(OURS, persistent)},
            peers={name: Runner(name, persistent) for name in peers.installed(settings, ["torch"])},
            references={},
            measure=functools.partial(remote.call_once, _epochs, settings),
            digest=lambda runner: None,
            rounds=2,
            with_baseline=(),
        )


def _epochs(settings: Settings, runner: Runner) -> Figures:
    batches = settings.size(5000, 4)
    dataset = importlib.import_module("benchmarks.listing").Listing(batches * _SIZE)
    make_loader = _maker(runner)  # Imports the library, and then JAX starts: both untimed.
    devices.split_and_put(np.zeros(_SIZE)).block_until_ready()
    without = _megabytes()

    began = time.perf_counter()
    loader = make_loader(dataset, _SIZE, settings.fixed(8, 2))
    with harness.opened(loader.epoch) as epoch:
        loaders.check(jax.block_until_ready(next(epoch)), dataset, _SIZE)
        started = time.perf_counter()
        # Short of the read-ahead, since workers may exit once they have made the last batch.
        most = batches - settings.fixed(50, 2)
        for _ in range(most):
            next(epoch)
        rate = most * _SIZE / (time.perf_counter() - started)
        memory = _megabytes() - without
        assert sum(1 for _ in epoch) == batches - most - 1
    waits = [_wait_for_first(loader) for _ in range(settings.fixed(_LATER_EPOCHS, 1))]
    return {
        _VERY_FIRST.name: (started - began) * 1e3,
        _LATER.name: statistics.median(waits) * 1e3,
        _MEMORY.name: memory,
        _RATE.name: rate,
    }


def _maker(runner: Runner) -> Any:
    if runner.library == OURS:
        return loaders.named(OURS if runner.persistent else loaders.NOT_PERSISTENT)
    return functools.partial(loaders.named(runner.library), persistent=runner.persistent)


def _wait_for_first(loader: loaders.Loader) -> float:
    began = time.perf_counter()
    with harness.opened(loader.epoch) as epoch:
        jax.block_until_ready(next(epoch))
        return time.perf_counter() - began


def _megabytes() -> float:
    """With the machine's files in memory, since no process need map the pickled dataset."""
    return loaders.proportional_megabytes() + getattr(psutil.virtual_memory(), "shared", 0) / 1e6
