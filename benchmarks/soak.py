"""Abandons many streams and reads many items, with threads switching as often as they can.

It fails if threads or memory grow, or if an item is wrong. The cycle collector is off throughout.
"""

import gc
import itertools
import sys
import threading
import time
from collections.abc import Callable, Sequence

import psutil
from absl import app, flags

import prefetch

STREAMS = flags.DEFINE_integer("streams", 100_000, "Streams to open and abandon.")
ITEMS = flags.DEFINE_integer("items", 10_000_000, "Items to read from one stream.")

CHAINS = [
    lambda: prefetch.py_prefetch(itertools.count),
    lambda: prefetch.py_prefetch(prefetch.py_prefetch(x for x in itertools.count())),
    lambda: iter(prefetch.Pipeline(itertools.count).map(abs, workers=2)),
    lambda: iter(prefetch.DataLoader(range(99), None, num_workers=1)),
]
MOST_GROWTH_MB = 5


def abandon(count: int) -> None:
    for i in range(count):
        stream = CHAINS[i % len(CHAINS)]().start()
        assert list(itertools.islice(stream, i % 3)) == list(range(i % 3))


def watch(what: str, count: int, work: Callable[[int], None]) -> None:
    """Does the work in tenths, and notes the memory after each."""
    began = time.perf_counter()
    sizes = []
    for _ in range(10):
        work(count // 10)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    growth = sizes[-1] - sizes[0]
    print(f"{count:,} {what} in {time.perf_counter() - began:.0f} s, memory {growth:+.1f} MB")
    assert growth < MOST_GROWTH_MB, sizes


def main(_: Sequence[str]) -> None:
    sys.setswitchinterval(1e-6)
    gc.disable()
    watch("streams", STREAMS.value, abandon)
    with prefetch.py_prefetch(itertools.count, 64) as stream:
        expected = itertools.count()

        def read(count: int) -> None:
            assert all(item == next(expected) for item in itertools.islice(stream, count))

        watch("items", ITEMS.value, read)
    print(f"{threading.active_count() - 1} threads left")
    assert threading.active_count() == 1


if __name__ == "__main__":
    app.run(main)
