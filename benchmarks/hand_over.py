"""How many trivial items pass from one thread to another in a second, and what measuring costs."""

import functools
import queue
import threading
import time

import grain
from jaxline import utils as jaxline_utils
from spdl.pipeline import PipelineBuilder
from torchdata import nodes

import prefetch
from benchmarks import harness, peers


def workloads(scale):
    n = 10_000 * scale

    def source():
        yield from range(n)

    def runners(size):
        return {
            harness.OURS: lambda: prefetch.py_prefetch(source, size),
            "jaxline": lambda: jaxline_utils.py_prefetch(source, size),
            "grain": lambda: grain.experimental.ThreadPrefetchIterDataset(
                peers.GrainSource(source), prefetch_buffer_size=size
            ),
            "torchdata": lambda: peers.run_torchdata(nodes.IterableWrapper(source()), size),
            "spdl": lambda: peers.run_spdl(PipelineBuilder().add_source(source()), size, 1),
            "(two bare queues)": lambda: _bare_queues(source(), size),
        }

    for size in (5, 64):
        title = f"Hand-over, buffer of {size}"
        yield harness.Workload(title, "items/s", runners(size), harness.rate(n), _in_order)

    def chain(stages):
        pipeline = prefetch.Pipeline(range(n // 5))
        return functools.reduce(lambda p, _: p.map(int), range(stages), pipeline).map(_spin)

    overheads = {
        harness.OURS: lambda: chain(0),
        "(with ten more stages)": lambda: chain(10),
        "(built-in map)": lambda: map(_spin, range(n // 5)),
    }
    title = "A stage of 100 microseconds"
    yield harness.Workload(title, "items/s", overheads, harness.rate(n // 5), _in_order)


def _bare_queues(items, size):
    """The floor for any design whose threads sleep: no errors, no close and no position."""
    full, free, end = queue.SimpleQueue(), queue.SimpleQueue(), object()

    def produce():
        for item in items:
            free.get()
            full.put(item)
        full.put(end)

    for _ in range(size):
        free.put(None)
    threading.Thread(target=produce).start()
    while (item := full.get()) is not end:
        free.put(None)
        yield item


def _in_order(runner):
    return hash(tuple(runner()))


def _spin(item):
    end = time.perf_counter() + 100e-6
    while time.perf_counter() < end:
        pass
    return item
