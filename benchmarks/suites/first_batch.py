"""How long a loader of JPEGs takes to its first batch. Each turn is a new process."""

import functools
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks import devices, harness, loaders, peers, pictures, remote
from benchmarks.harness import OURS, Column, Figures, Settings, Workload

_VERY_FIRST = Column("Very first, ms", more_is_better=False)
_LATER = Column("Later epoch, ms", more_is_better=False)
_PEERS = (*loaders.PEERS, peers.TF_DATA)


def workloads(settings: Settings) -> Iterator[Workload]:
    yield Workload(
        "The first batch",
        [_VERY_FIRST, _LATER],
        ours={name: name for name in (OURS, loaders.NOT_PERSISTENT, loaders.THREADS)},
        peers={name: name for name in peers.installed(settings, _PEERS)},
        references={},
        measure=functools.partial(remote.call_once, _first_batches, settings),
        digest=lambda name: None,
        rounds=2,
        with_baseline=(),
    )


def _first_batches(settings: Settings, name: str) -> Figures:
    workers = settings.fixed(harness.cores(), 1)
    size = settings.size(64, 8)
    dataset = pictures.Jpegs(size * workers)
    make_loader = loaders.named(name)  # Imports the library, and then JAX starts: both untimed.
    devices.split_and_put(np.zeros(size)).block_until_ready()

    began = time.perf_counter()
    loader = make_loader(dataset, size, workers)
    waits = []
    # Each of grain's passes starts new workers, which takes too long to repeat.
    for _ in range(2 if name == "grain" else 6):
        with harness.opened(loader.epoch) as batches:
            first = jax.block_until_ready(next(batches))
            waits.append((time.perf_counter() - began) * 1e3)
            assert sum(1 for _ in batches) == workers - 1
        loaders.check(first, dataset, size)
        began = time.perf_counter()
    return {_VERY_FIRST.name: waits[0], _LATER.name: statistics.median(waits[1:])}
