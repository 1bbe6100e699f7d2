"""What it costs to give each record a random generator of its own."""

from collections.abc import Iterator

import numpy as np

import prefetch
from benchmarks import harness, peers
from benchmarks.harness import OURS, Column, Settings, Workload

_RATE = Column("Records a second", more_is_better=True)


def workloads(settings: Settings) -> Iterator[Workload]:
    records = range(settings.size(20_000, 10))
    yield Workload(
        "A generator for each record",
        [_RATE],
        ours={OURS: lambda: prefetch.Pipeline(records).random_map(_draw_once)},
        peers=peers.runners(settings, ["grain"], "random_map", records, _draw_once),
        references={
            "default_rng by hand": lambda: (
                _draw_once(record, np.random.default_rng(record)) for record in records
            )
        },
        measure=harness.whole_pass(_RATE, len(records)),
        digest=lambda runner: list(runner()),
    )


def _draw_once(record: int, rng: np.random.Generator) -> int:
    """It drops the draw, in which the runners differ."""
    rng.random()
    return record
