"""Helpers that several test files share."""

import collections
import itertools
import random

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support import Boom, read, via_json


def order(epoch):
    return random.Random(epoch).sample(range(6), 6)


def orders(*epochs):
    return [x for epoch in epochs for x in order(epoch)]


class Shuffled:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(order(self.epoch))


class Secretive:
    """It does not show its epoch."""

    seed = 0

    def set_epoch(self, epoch):
        self.seed = epoch

    def __iter__(self):
        return iter(order(self.seed))


class Reseeded:
    def __init__(self):
        self.rng = random.Random()

    def set_epoch(self, epoch):
        self.rng.seed(epoch)

    def __iter__(self):
        return iter(self.rng.sample(range(6), 6))


class Curriculum:
    scale = 0.0

    def set_epoch(self, epoch):
        self.scale = epoch / 8

    def __len__(self):
        return 6

    def __getitem__(self, i):
        return order(int(self.scale * 8))[i]


def draw(index, rng):
    return index, rng.random()


class Files:
    """Opens inputs that record when they are open, and how far they are read."""

    def __init__(self, length=5, fail=None):
        self.length, self.fail = length, fail
        self.opened, self.open, self.most, self.reads = [], set(), 0, 0

    def __call__(self, name):
        self.opened.append(name)
        self.open.add(name)
        self.most = max(self.most, len(self.open))
        return File(self, name)


class File:
    def __init__(self, files, name):
        self.files, self.name, self.lines = files, name, iter(range(files.length))

    def __iter__(self):
        return self

    def __next__(self):
        record = self.name, next(self.lines)
        self.files.reads += 1
        if record == self.files.fail:
            raise Boom
        return record

    def close(self):
        self.files.open.discard(self.name)


def run_for(pipeline, n, state=None):
    """The next `n` items, and the state after them."""
    with pipeline.iterate(state) as stream:
        return read(itertools.islice(stream, n)), via_json(stream.state())


def tokens(x):
    return {"t": [x + 1] * (1 + x % 3)}


def examples_in(row):
    """Each example's share of a row. Its tokens add up to one."""
    return [(int(t) - 1, 1 / (1 + (t - 1) % 3)) for t in row["t"] if t]


def whole(x):
    return [(x, 1)]


def flattened(items):
    return [share for shares in items for share in shares]


# Each turns numbers into lists of (number, share of it).
HOLDERS = {
    "shuffle": lambda p: p.shuffle(20).map(whole),
    "two shuffles": lambda p: p.shuffle(20).shuffle(7).map(whole),
    "batch, shuffle": lambda p: p.map(whole).batch(7, collate_fn=flattened).shuffle(4),
    "bucket": lambda p: p.map(whole).bucket(
        lambda x: x[0][0] % 3, [1, 2], [9, 4], collate_fn=flattened
    ),
    "bucket, shuffle": lambda p: HOLDERS["bucket"](p).shuffle(3),
    "pack": lambda p: p.map(tokens).pack(7).map(examples_in),
    "pack, shuffle": lambda p: HOLDERS["pack"](p).shuffle(5),
    "chunk, shuffle": lambda p: p.map(tokens).chunk(7).map(examples_in).shuffle(5),
    "interleave": lambda p: p.interleave(lambda x: [[(x, 0.5)]] * 2, 3, workers=1).shuffle(4),
    "buffered": lambda p: p.prefetch(50).shuffle(20).prefetch(50).map(whole),
}
holders = pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)


def arrivals(items):
    counts = collections.Counter()
    for x, share in flattened(items):
        counts[x] += share
    return {x: round(count, 6) for x, count in counts.items()}


def sequences(lengths):
    return [{"t": np.full(n, i + 1)} for i, n in enumerate(lengths)]


DOCUMENTS = st.lists(st.integers(0, 30), max_size=20).map(
    lambda lengths: [{"t": 100 * i + np.arange(1, n + 1), "id": i} for i, n in enumerate(lengths)]
)


def segments_of(row):
    """The tokens of each segment, once its other fields are seen to fit them."""
    for segment in range(1, row["t_segment_ids"].max() + 1):
        where = row["t_segment_ids"] == segment
        assert row["t_positions"][where].tolist() == list(range(where.sum()))
        assert (row["id"][where] == row["t"][where] // 100).all()
        yield row["t"][where].tolist()
    padding = row["t_segment_ids"] == 0
    assert (row["t"][padding] == -100).all() and not row["id"][padding].any()
