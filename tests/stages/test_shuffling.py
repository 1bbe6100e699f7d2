import collections
import itertools
import tracemalloc

import numpy as np
import pytest

from prefetch import Pipeline


def test_shuffle_keeps_every_item_and_is_even():
    assert list(Pipeline(range(9)).shuffle(1)) == list(range(9))
    out = list(Pipeline(range(500)).shuffle(10))
    assert sorted(out) == list(range(500)) and all(x < i + 10 for i, x in enumerate(out))
    orders = Pipeline(range(3)).shuffle(3).batch(3, collate_fn=tuple).repeat(3000)
    _, counts = np.unique(list(orders), axis=0, return_counts=True)
    assert len(counts) == 6 and abs(counts - 500).max() < 80


@pytest.mark.parametrize(
    "source",
    [
        Pipeline(itertools.count),
        Pipeline.mix([Pipeline(itertools.count) for _ in range(100)]),
    ],
    ids=["integers", "mix"],
)
def test_the_memory_of_a_shuffle_follows_its_buffer(source):
    tracemalloc.start()
    try:
        stream = iter(source.shuffle(2000))
        next(stream)
        when_full, _ = tracemalloc.get_traced_memory()
        collections.deque(itertools.islice(stream, 25_000), maxlen=0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * when_full
