"""Examples a second to the devices, from a worker for each core, once the workers have started."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import psutil

from benchmarks import data, harness, loaders, peers, pictures
from benchmarks.harness import OURS, Column, Figures, Settings, Workload

_RATE = Column("Examples a second", more_is_better=True)
_IDLE_PERCENT = 15
_LENGTH = 2**17  # So long that no runner is timed across the end of an epoch.
_PEERS = (*loaders.PEERS, peers.TF_DATA)


class Runner(NamedTuple):
    loader: str
    workers: int


def workloads(settings: Settings) -> Iterator[Workload]:
    jobs = (
        ("pure Python", data.PurePython, 64),
        ("small images, cropped and flipped", data.Flipped, 128),
        ("small images, augmented", pictures.Augmented, 64),
        ("600 KB examples", data.Cheap, 32),
        ("JPEG decode and resize", pictures.Jpegs, 16),
    )
    for title, dataset, size in jobs:
        with contextlib.ExitStack() as streams:
            yield _workload(title, dataset(_LENGTH), settings.size(size, 8), settings, streams)


def _workload(
    title: str, dataset: data.Dataset, size: int, settings: Settings, streams: contextlib.ExitStack
) -> Workload:
    """Each runner has one stream for all its turns, and rests between them with full buffers."""
    workers = settings.fixed(harness.cores(), 1)
    running: dict[Runner, Iterator[Any]] = {}

    def digest(runner: Runner) -> None:
        loader = loaders.named(runner.loader)(dataset, size, runner.workers)
        running[runner] = streams.enter_context(harness.opened(loader.for_ever))
        for _ in range(workers):
            loaders.check(next(running[runner]), dataset, size)

    def measure(runner: Runner) -> Figures:
        together = max(runner.workers, 1)

        def one_from_each_worker() -> None:
            for _ in range(together):
                jax.block_until_ready(next(running[runner]))

        _wait_until_others_rest(settings)
        for _ in range(_most_ahead(runner)):
            next(running[runner])
        mean = harness.seconds_per_call(one_from_each_worker, 2, settings.seconds(0.7))
        return {_RATE.name: together * size / mean}

    return Workload(
        f"Processes: {title}",
        [_RATE],
        ours={
            OURS: Runner(loaders.DEFAULTS, workers),
            loaders.THREADS: Runner(loaders.THREADS, workers),
            "prefetch, no workers": Runner(loaders.THREADS, 0),
        },
        peers={name: Runner(name, workers) for name in peers.installed(settings, _PEERS)},
        references={},
        measure=measure,
        digest=digest,
        rounds=3,
        with_baseline=(),
        notes={"Workers": str(workers)},
    )


def _wait_until_others_rest(settings: Settings) -> None:
    """The runner before this one goes on until its buffers are full, which can take seconds."""
    deadline = time.monotonic() + settings.seconds(5)
    while time.monotonic() < deadline and psutil.cpu_percent(0.1) > _IDLE_PERCENT:
        pass


def _most_ahead(runner: Runner) -> int:
    """More batches than a runner makes while it rests, as counted. They must not be timed."""
    if runner.loader == "grain":
        return 6 * runner.workers + 10
    return 2 * runner.workers + 6
