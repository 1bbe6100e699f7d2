"""A pool of threads that finds its own size, beside pools of fixed sizes. No device is used."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import prefetch
from benchmarks import data, harness, pictures
from benchmarks.harness import Column, Figures, Settings, Workload

_RATE = Column("Examples a second", more_is_better=True)
_WORKERS = Column("Workers at the end", more_is_better=False, compared=False)
_LENGTH = 2**18


def workloads(settings: Settings) -> Iterator[Workload]:
    cores = harness.cores()
    yield _workload("2 ms reads", data.SlowReads(_LENGTH), [32, 64, 128], settings)
    yield _workload("JPEG decoding", pictures.Jpegs(_LENGTH), [cores, 1, 4 * cores], settings)
    yield _workload("pure Python", data.PurePython(_LENGTH), [1, 2, 16], settings)


def _workload(
    title: str, dataset: data.Dataset, sizes: Sequence[int], settings: Settings
) -> Workload:
    """The first of `sizes` is the one that an earlier revision runs too."""
    size = settings.size(16, 2)

    def load(workers: Any) -> prefetch.Stream[Any]:
        return iter(
            prefetch.DataLoader(
                dataset, size, shuffle=True, seed=0, num_workers=workers, processes=False
            )
        )

    def digest(workers: int | str) -> int:
        with load(workers) as stream:
            return zlib.crc32(next(stream)[0])

    def measure(workers: int | str) -> Figures:
        to_settle = settings.seconds(3 if workers == "auto" else 0.2)
        with load(workers) as stream:
            harness.seconds_per_call(stream.__next__, 1, to_settle)
            mean = harness.seconds_per_call(stream.__next__, 1, settings.seconds(0.8))
            chosen = max(stage.workers for stage in stream.report().stages)
        return {_RATE.name: size / mean, _WORKERS.name: chosen}

    fixed = {f"num_workers={workers}": workers for workers in sorted(sizes)}
    return Workload(
        f"Automatic size: {title}",
        [_RATE, _WORKERS],
        ours={'num_workers="auto"': "auto", **fixed},
        peers={},
        references={},
        measure=measure,
        digest=digest,
        rounds=3,
        compared=(),
        with_baseline=[f"num_workers={sizes[0]}"],
    )
