import random
import threading

import numpy as np
import pytest

from prefetch import Collate, ConcatDataset, DataLoader
from tests.light import Computed
from tests.support import LIMIT, read

SHAPES = {
    "array": lambda buffer: buffer,
    "view": lambda buffer: (buffer[:], "name"),
    "dict": lambda buffer: {"x": buffer, "y": int(buffer[0])},
    "nested": lambda buffer: {"x": {"y": [buffer]}},
    "strided": lambda buffer: buffer[::2],
}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
COLLATORS = {"default": None, "library": Collate(), "list": list}


def reusing(shape):
    """A function that gives the same buffer each time that one thread calls it."""
    local = threading.local()

    def fill(i, _=None):
        buffer = vars(local).setdefault("buffer", np.zeros(4, int))
        buffer[:] = i
        return shape(buffer)

    return fill


def fresh(shape, n):
    return [shape(np.full(4, i)) for i in range(n)]


@shapes
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("collate_fn", COLLATORS.values(), ids=COLLATORS)
def test_a_dataset_or_a_transform_may_reuse_a_buffer(shape, workers, collate_fn):
    options = {"num_workers": workers, "collate_fn": collate_fn, "processes": False}
    expected = read(DataLoader(fresh(shape, 50), 8, collate_fn=collate_fn))
    fill = reusing(shape)
    late = ConcatDataset([fresh(shape, 20), Computed(30, lambda i: fill(20 + i))])
    assert read(list(DataLoader(late, 8, **options))) == expected
    assert read(list(DataLoader(range(50), 8, transform=reusing(shape), **options))) == expected


@shapes
def test_a_collator_or_an_unbatched_dataset_may_reuse_a_buffer(shape):
    fill = reusing(shape)
    options = {"num_workers": 1, "processes": False}
    collated = DataLoader(range(9), collate_fn=lambda examples: fill(*examples), **options)
    assert read(list(collated)) == read(fresh(shape, 9))
    assert read(list(DataLoader(Computed(9, fill), None, **options))) == read(fresh(shape, 9))


def test_what_is_fresh_or_in_a_list_is_not_copied():
    addresses = []

    def make(i):
        array = np.full(4, i)
        addresses.append(array.ctypes.data)
        return {"x": array}

    options = {"num_workers": 1, "processes": False}
    (batch,) = DataLoader(Computed(3, make), 3, collate_fn=list, **options)
    assert [example["x"].ctypes.data for example in batch] == addresses
    arrays = [np.zeros(2), np.ones(2)]
    assert all(a is b for a, b in zip(DataLoader(arrays, None, **options), arrays, strict=True))


@pytest.mark.parametrize("seed", range(30))
def test_writing_rows_as_they_are_read_gives_what_collating_does(seed):
    rng = random.Random(seed)
    usual = [
        np.arange(3),
        np.float32(2),
        np.ones(()),
        1,
        "a",
        None,
        [1, 2],
        ["a"],
        [],
        np.ones((2, 2), bool),
    ]
    fields = [np.arange(3), *rng.sample(usual, rng.choice([1, 2]))]

    def record(i):
        odd = [np.arange(3.0), np.arange(3, dtype=">i4"), [1, 2, 3], np.arange(3)[::-1]]
        values = [rng.choice(odd) if rng.random() < 0.1 else fields[0] + i, *fields[1:]]
        items = list(zip("abc", values))
        return tuple(values) if seed % 2 else dict(items[:: -1 if i == 5 else 1])

    records = [record(i) for i in range(14)]
    bad = rng.randrange(20)
    dataset = Computed(14, lambda i: 1 / 0 if i == bad else records[i])
    options = {"pad_last": seed % 3 == 0, "max_errors": 1}
    ours, theirs = (DataLoader(dataset, 4, collate_fn=c, **options) for c in (None, Collate()))
    assert repr(list(ours)) == repr(list(theirs))


def test_a_dataset_may_reuse_a_list():
    tokens = []

    def fill(i):
        tokens[:] = [i, i]
        return {"tokens": tokens}

    assert read(DataLoader(Computed(3, fill), 3)) == [{"tokens": [[0, 0], [1, 1], [2, 2]]}]


def test_the_first_row_gives_the_order_of_keys_whichever_thread_reads_first():
    def record(i):
        if i == 0:
            assert others_are_written.wait(LIMIT)
            return {"a": i, "b": np.full(2, i)}
        if i == 2:
            others_are_written.set()
        return {"b": np.full(2, i), "a": i}

    others_are_written = threading.Event()
    (batch,) = DataLoader(Computed(3, record), 3, num_workers=2, processes=False)
    assert list(batch) == ["a", "b"] and batch["b"][:, 0].tolist() == [0, 1, 2]
