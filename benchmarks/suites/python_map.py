"""A pure-Python function on two threads. It needs no peer, so it runs on free-threaded Python."""

import concurrent.futures
import functools
import sys
from collections.abc import Iterator

import prefetch
from benchmarks import data, harness
from benchmarks.harness import OURS, Column, Settings, Workload

_RATE = Column("Items a second", more_is_better=True)


def workloads(settings: Settings) -> Iterator[Workload]:
    items = range(settings.size(500, 10))
    work = functools.partial(data.churn, steps=10_000)

    def executor() -> Iterator[int]:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            yield from pool.map(work, items)

    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    yield Workload(
        f"Pure-Python map on 2 threads, {'with the GIL' if has_gil else 'free-threaded'}",
        [_RATE],
        ours={OURS: lambda: prefetch.Pipeline(items).map(work, workers=2)},
        peers={"ThreadPoolExecutor.map": executor},
        references={"A serial loop": lambda: map(work, items)},
        measure=harness.whole_pass(_RATE, len(items)),
        digest=lambda runner: list(runner()),
        # With the GIL no thread can gain, so any difference is drift.
        compared=() if has_gil else (OURS,),
    )
