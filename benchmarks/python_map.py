"""A pure-Python function on two workers. It needs no peer, so it runs on free-threaded Python."""

import concurrent.futures
import sys

import prefetch
from benchmarks import harness


def work(seed):
    # Small constants only: threads contend for the reference count of any other that they share.
    for i in range(10_000):
        seed = (seed * 31 + i) % 251
    return seed


def workloads(scale):
    n = 1000 * scale

    def executor():
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            yield from pool.map(work, range(n))

    runners = {
        harness.OURS: lambda: prefetch.Pipeline(range(n)).map(work, workers=2),
        "ThreadPoolExecutor.map": executor,
        "(serial)": lambda: map(work, range(n)),
    }
    kind = "with the GIL" if getattr(sys, "_is_gil_enabled", lambda: True)() else "free-threaded"
    title = f"Pure-Python map, 2 workers, {kind}"
    yield harness.Workload(title, "items/s", runners, harness.rate(n), lambda run: list(run()))
