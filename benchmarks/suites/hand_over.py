"""How many trivial items pass from one thread to another in a second, and what a stage costs."""

import functools
import time
from collections.abc import Iterator

import prefetch
from benchmarks import by_hand, harness, peers
from benchmarks.harness import OURS, Column, Figures, Settings, Source, Workload

_PEERS = ("jaxline", "grain", "torchdata", "spdl", peers.TF_DATA)
_RATE = Column("Items a second", more_is_better=True)


def workloads(settings: Settings) -> Iterator[Workload]:
    yield _hand_over(settings, 5)
    yield _hand_over(settings, 64)
    yield _stages(settings)


def _hand_over(settings: Settings, size: int) -> Workload:
    """A pass lasts for a fixed time, since the runners' speeds differ a hundredfold."""
    seconds = settings.seconds(0.15) * settings.scale

    def source() -> Iterator[int]:
        end = time.perf_counter() + seconds
        yield from range(200)
        while time.perf_counter() < end:
            yield from range(200)

    def measure(runner: Source) -> Figures:
        began = time.perf_counter()
        count = len(list(runner()))
        return {_RATE.name: count / (time.perf_counter() - began)}

    return Workload(
        f"Hand-over, buffer of {size}",
        [_RATE],
        ours={OURS: lambda: prefetch.py_prefetch(source, size)},
        peers=peers.runners(settings, _PEERS, "hand_over", source, size),
        references={"Two bare queues": lambda: by_hand.on_thread(source(), size)},
        measure=measure,
        digest=lambda runner: list(runner())[:200],
    )


def _stages(settings: Settings) -> Workload:
    count = settings.size(1500, 10)

    def chain(stages: int) -> prefetch.Pipeline[int]:
        pipeline = prefetch.Pipeline(range(count))
        for _ in range(stages):
            pipeline = pipeline.map(int)
        return pipeline.map(_spin)

    ours = {
        OURS: functools.partial(chain, 0),
        "prefetch, with ten more stages": functools.partial(chain, 10),
    }
    return Workload(
        "A map of 100 microseconds",
        [_RATE],
        ours=ours,
        peers={},
        references={"The built-in map": lambda: map(_spin, range(count))},
        measure=harness.whole_pass(_RATE, count),
        digest=lambda runner: list(runner()),
        with_baseline=list(ours),
    )


def _spin(item: int) -> int:
    end = time.perf_counter() + 100e-6
    while time.perf_counter() < end:
        pass
    return item
