"""The CPU time that the main process spends on a batch, which is what limits a large host."""

import functools
import time
from collections.abc import Iterator

from benchmarks import data, harness, loaders, peers, remote
from benchmarks.harness import OURS, Column, Figures, Settings, Workload

_SIZE = 16


def workloads(settings: Settings) -> Iterator[Workload]:
    counts = (1, 2) if settings.smoke else (2, 8, 32, 128)
    yield Workload(
        "The main process's CPU time for a batch",
        [_column(workers) for workers in counts],
        ours={OURS: OURS},
        peers={name: name for name in peers.installed(settings, ["torch"])},
        references={},
        measure=functools.partial(remote.call_once, _cpu_times, settings, counts),
        digest=lambda name: None,
        rounds=2,
        with_baseline=(),
    )


def _column(workers: int) -> Column:
    return Column(f"{workers} workers, ms", more_is_better=False)


def _cpu_times(settings: Settings, counts: tuple[int, ...], name: str) -> Figures:
    return {_column(workers).name: _cpu_time(settings, name, workers) for workers in counts}


def _cpu_time(settings: Settings, name: str, workers: int) -> float:
    dataset = data.Small(2**20)
    batches = settings.size(2000, 4)
    with harness.opened(loaders.named(name)(dataset, _SIZE, workers).for_ever) as stream:
        for _ in range(6 * workers):  # Until every worker and buffer has been used.
            batch = next(stream)
        loaders.check(batch, dataset, _SIZE)
        began = time.process_time()
        for _ in range(batches):
            next(stream)
        return (time.process_time() - began) / batches * 1e3
