import collections
import itertools
import tracemalloc

import numpy as np
import pytest

from prefetch import DataLoader, Hosts, Pipeline
from tests.loader.support import Records
from tests.stages.support import run_for

INDEXED = {
    "list": lambda data: Pipeline(list(range(len(data)))).map(data.__getitem__),
    "dataset": Pipeline,
    "workers": lambda data: Pipeline(data).map(dict, workers=2, max_errors=1).prefetch(),
    "twice": lambda data: Pipeline(data).shuffle(),
}


@pytest.mark.parametrize("build", INDEXED.values(), ids=INDEXED)
@pytest.mark.parametrize("n", [30, 5000])
def test_with_no_size_indexed_data_is_shuffled_fully_and_resumes_without_reading(build, n):
    def shuffled(data, seed=0):
        return build(data).shuffle(seed=seed).map(lambda example: int(example["i"]))

    first, second = np.reshape(list(shuffled(Records(n)).repeat(2)), (2, n)).tolist()
    assert sorted(first) == sorted(second) == [*range(n)] and first != second
    assert first != list(shuffled(Records(n), seed=1))
    assert abs(np.corrcoef(first, range(n))[0, 1]) < 3 / n**0.5
    _, state = run_for(shuffled(Records(n)), n - 7)
    data = Records(n)
    assert list(shuffled(data).iterate(state)) == first[-7:]
    assert sorted(data.reads) == sorted(first[-7:])


def test_a_full_shuffle_goes_with_skip_and_for_host():
    def build(data):
        return Pipeline(data).skip(5).shuffle().map(lambda example: example["i"])

    whole = list(build(Records(25)))
    assert sorted(whole) == [*range(5, 25)] and len(build(Records(25))) == 20
    assert sorted(build(Records(25)).skip(3).shuffle()) == sorted(whole[3:])
    for index in range(3):
        data = Records(25)
        assert list(build(data).skip(3).for_host(Hosts(index, 3))) == whole[3 + index :: 3]
        assert data.reads == whole[3 + index :: 3]
    assert list(Pipeline([]).shuffle()) == list(Pipeline([1]).skip(3).shuffle()) == []
    assert len(next(iter(Pipeline(range(10**15)).shuffle().batch(4)))) == 4


@pytest.mark.parametrize(
    "pipeline",
    [Pipeline(lambda: [1]), Pipeline([1]).filter(bool), Pipeline([1]).batch(1), DataLoader([1])],
)
def test_a_full_shuffle_of_other_data_asks_for_a_size(pipeline):
    with pytest.raises(ValueError, match="Pass a buffer size"):
        pipeline.shuffle()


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


@pytest.mark.parametrize("lengths", [[4, 6, 9], [9, 6, 4]])
@pytest.mark.parametrize("skipped", [0, 2])
def test_a_full_shuffle_follows_a_length_that_set_epoch_changes(lengths, skipped):
    class Curriculum:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return lengths[self.epoch]

        def __getitem__(self, index):
            return self.epoch, index

    pipeline = Pipeline(Curriculum()).skip(skipped).shuffle().repeat(len(lengths))
    assert sorted(pipeline) == [(e, i) for e, n in enumerate(lengths) for i in range(skipped, n)]
