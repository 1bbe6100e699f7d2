"""Resume behind a stage that reads again what it held, when the world has not stood still."""

import collections
import itertools
import json
import logging
import random
import tracemalloc
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import ArrayDataset, DataLoader, Pipeline
from tests.support import Boom, read, via_json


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


class Flaky:
    """Fails once on each of `bad`."""

    def __init__(self, *bad):
        self.bad = set(bad)

    def __call__(self, x, rng=None):
        if x in self.bad:
            self.bad.remove(x)
            raise Boom
        return x


SKIPPERS = {
    "map": lambda fn, most: Pipeline(range(60)).map(fn, max_errors=most),
    "workers": lambda fn, most: Pipeline(range(60)).map(fn, workers=2, max_errors=most),
    "flat_map": lambda fn, most: Pipeline(range(60)).flat_map(lambda x: [fn(x)], max_errors=most),
    "loader": lambda fn, most: DataLoader(range(60), None, transform=fn, max_errors=most),
    "batches": lambda fn, most: DataLoader(
        range(60), 4, num_workers=2, collate_fn=list, transform=fn, max_errors=most
    ).flat_map(list),
}
skippers = pytest.mark.parametrize("skipper", SKIPPERS.values(), ids=SKIPPERS)


@holders
@skippers
def test_a_replay_makes_the_same_skips(hold, skipper):
    expected = read(hold(skipper(Flaky(1, 5), 9).repeat(2)))
    for position in (4, len(expected) // 2):
        head, state = run_for(hold(skipper(Flaky(1, 5), 9).repeat(2)), position)
        # The records have recovered, and the allowance is gone.
        middle, state = run_for(hold(skipper(Flaky(), 0).repeat(2)), 1, state)
        assert head + middle + read(hold(skipper(Flaky(), 1).repeat(2)).iterate(state)) == expected


@skippers
def test_a_replay_makes_no_new_skip(skipper):
    head, state = run_for(skipper(Flaky(), 9).shuffle(20), 5)
    held = min(set(range(20)) - set(head))
    with pytest.raises(Boom, match="before the state was saved.*resume again"):
        list(skipper(Flaky(held), 9).shuffle(20).iterate(state))
    rest = list(skipper(Flaky(50), 9).shuffle(20).iterate(state))
    assert sorted(head + rest) == [x for x in range(60) if x != 50]


def test_a_state_holds_only_the_skips_that_a_replay_will_meet():
    pipeline = Pipeline(range(10**5)).map(lambda x: 1 // (x % 10), max_errors=10**5).shuffle(5)
    logging.disable(logging.WARNING)
    try:
        assert len(json.dumps(run_for(pipeline, 20_000)[1])) < 500
    finally:
        logging.disable(logging.NOTSET)


GROWING = {
    "repeat": lambda n: Pipeline(range(30)).repeat(n),
    "take": lambda n: Pipeline(range(30)).repeat().take(30 * n),
    "mix": lambda n: Pipeline.mix(
        [Pipeline(range(5)).repeat(n), Pipeline(range(5, 30)).repeat(n)], stop="all"
    ),
}


@holders
@pytest.mark.parametrize("source", GROWING.values(), ids=GROWING)
def test_a_run_that_is_extended_gives_every_example_the_right_number_of_times(hold, source):
    total = len(read(hold(source(2))))
    for position in {total, total - 1, total - 3, total // 2}:
        head, state = run_for(hold(source(2)), position)
        rest = read(hold(source(3)).iterate(state))
        assert arrivals(head + rest) == dict.fromkeys(range(30), 3)
        for steps in (1, 4):
            middle, later = run_for(hold(source(3)), min(steps, len(rest)), state)
            assert middle + read(hold(source(3)).iterate(later)) == rest


def test_the_finished_run_of_the_manual_can_be_extended():
    def build(epochs):
        return Pipeline(range(5000)).repeat(epochs).shuffle(1000).batch(100)

    head, state = run_for(build(2), 100)
    assert np.bincount(np.ravel(head + read(build(3).iterate(state)))).tolist() == [3] * 5000


def mixed(weights):
    inputs = [Pipeline(range(1000 * i, 1000 * i + 40)) for i in range(3)]
    return Pipeline.mix(inputs, weights, stop="all")


EVERY_INPUT = dict.fromkeys([1000 * i + x for i in range(3) for x in range(40)], 1)
WEIGHTS = st.lists(st.sampled_from([0, 1, 5]), min_size=3, max_size=3).filter(any)


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.sampled_from(["none", *HOLDERS]), st.lists(st.tuples(WEIGHTS, st.integers(0, 3)), max_size=4)
)
def test_weights_may_change_at_every_resume(holder, changes):
    hold = HOLDERS.get(holder, lambda p: p.map(whole))
    got, state = [], None
    for weights, steps in changes:
        items, state = run_for(hold(mixed(weights)), steps, state)
        got += items
    got += read(hold(mixed([1, 1, 1])).iterate(state))
    assert arrivals(got) == EVERY_INPUT


def test_new_weights_take_effect_and_are_logged(caplog):
    head, state = run_for(mixed([1, 1, 0]), 10)
    assert not caplog.text
    rest = list(mixed([0, 1, 1]).iterate(state))
    assert "mix changes its weights from [0.5, 0.5, 0] to [0, 0.5, 0.5]" in caplog.text
    assert min(rest) >= 1000
    assert [x for x in head + rest if 1000 <= x < 2000] == list(range(1000, 1040))


def test_a_schedule_sets_the_weights_of_each_draw():
    def annealed(n):
        return [n < 10, 10 <= n < 15, n >= 15]

    assert [x // 1000 for x in mixed(annealed).take(20)] == [0] * 10 + [1] * 5 + [2] * 5
    with pytest.raises(ValueError, match="2 weights for 3"):
        list(mixed(lambda n: [1, 1]))


def test_a_schedule_may_change_only_where_no_replay_needs_it():
    def first(n):
        return [1 + n, 20, 5]

    head, state = run_for(mixed(first).shuffle(20), 5)
    for other in ([0, 0, 1], lambda n: [0, 1, n]):
        with pytest.raises(ValueError, match="24 items in.*Keep the old schedule"):
            next(mixed(other).shuffle(20).iterate(state))
    rest = list(mixed(lambda n: first(n) if n < 24 else [1, 1, 1]).shuffle(20).iterate(state))
    assert sorted(head + rest) == sorted(EVERY_INPUT)


BATCHED = {
    "batch": lambda size: Pipeline(range(50)).shuffle(9).batch(size),
    "loader": lambda size: DataLoader(range(50), size, True),
    "sampler": lambda size: DataLoader(range(50), size, sampler=range(49, -1, -1)),
    "iterable": lambda size: DataLoader(lambda: range(50), size),
    "weighted": lambda size: DataLoader(range(50), size, weights=np.arange(50)),
}


@hypothesis.settings(max_examples=120)
@hypothesis.given(
    st.sampled_from(sorted(BATCHED)),
    st.booleans(),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), max_size=4),
)
def test_the_batch_size_may_change_at_every_resume(name, held, changes):
    def build(size):
        batches = BATCHED[name](size).repeat(3)
        return batches.shuffle(3) if held else batches

    got, state = [], None
    for size, steps in changes:
        batches, state = run_for(build(size), steps, state)
        assert held or all(len(batch) <= size for batch in batches)
        got += batches
    got += read(build(4).iterate(state))
    arrange = sorted if held else list
    assert arrange(flattened(got)) == arrange(flattened(read(BATCHED[name](1).repeat(3))))


def test_a_new_batch_size_is_logged(caplog):
    _, state = run_for(DataLoader(range(20), 2), 3)
    assert read(DataLoader(range(20), 8).iterate(state)) == [[*range(6, 14)], [*range(14, 20)]]
    assert "batch size from 2 to 8" in caplog.text


UNREPEATABLE = {
    "list": lambda: Pipeline(lambda: random.sample(range(100), 100)),
    "generator": lambda: Pipeline(lambda: ({"x": np.random.rand(9)} for _ in range(100))),
    "objects": lambda: Pipeline(lambda: [SimpleNamespace(x=random.random()) for _ in range(100)]),
    "paths": lambda: Pipeline(lambda: [f"/{i}/data.json" for i in random.sample(range(100), 100)]),
    "indexed": lambda: Pipeline(lambda: ArrayDataset(np.random.permutation(100))),
    "input": lambda: Pipeline([10**6]).flat_map(lambda n: random.sample(range(n), 100)),
    "built anew": lambda: Pipeline(random.sample([f"f{i}" for i in range(100)], 100)),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
@pytest.mark.parametrize("buffer_size", [0, 60])
def test_a_source_that_does_not_replay_the_same_warns_once(name, buffer_size):
    def build():
        source = UNREPEATABLE[name]()
        return source.shuffle(buffer_size) if buffer_size else source

    _, state = run_for(build(), 20)
    with pytest.warns(RuntimeWarning, match="replay of (source|flat_map).*differs") as caught:
        list(build().iterate(state))
    assert len(caught) == 1


def test_a_filter_that_has_changed_before_a_stage_that_holds_items_warns():
    _, state = run_for(Pipeline(range(99)).filter(lambda x: x % 2).shuffle(9), 5)
    with pytest.warns(RuntimeWarning, match="shuffle.*the replay differs"):
        list(Pipeline(range(99)).filter(lambda x: x % 3).shuffle(9).iterate(state))


def test_a_zip_of_loaders_in_a_factory_warns_in_its_second_epoch():
    def build():
        a, b = DataLoader(range(40), 2, True), DataLoader(range(40), 2, True, seed=1)
        return Pipeline(lambda: zip(a, b)).repeat()

    _, state = run_for(build(), 25)
    with pytest.warns(RuntimeWarning, match="differs.*per_epoch"):
        run_for(build(), 1, state)


def test_only_the_first_items_are_looked_into():
    class Counted(dict):
        looks = 0

        def __iter__(self):
            Counted.looks += 1
            return super().__iter__()

    assert len(list(Pipeline(lambda: (Counted(x=i) for i in range(500))))) == 500
    assert Counted.looks == 8


def test_items_that_cannot_be_compared_across_processes_give_no_warning():
    def build(folder):
        return Pipeline(lambda: ((object(), {1, 2}, f"/{folder}/{i}.json") for i in range(20)))

    assert len(list(build("new").iterate(run_for(build("old"), 9)[1]))) == 11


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


def skipping_in_a_factory(has_changed):
    def read(x):
        if x == 20 and not has_changed:
            raise OSError
        return x

    return Pipeline(lambda: Pipeline(range(100)).map(read, max_errors=1))


def mixing_in_a_factory(has_changed):
    inputs = [Pipeline([0] * 99), Pipeline([0] * 99)]  # No fingerprint could tell them apart.
    return Pipeline(lambda: Pipeline.mix(inputs, [1, 3 if has_changed else 1]))


@pytest.mark.parametrize("build", [skipping_in_a_factory, mixing_in_a_factory])
@pytest.mark.parametrize("hold", [lambda p: p.prefetch(), lambda p: p.shuffle(30)])
def test_a_pipeline_from_a_factory_warns_if_it_replays_to_another_position(build, hold):
    head, state = run_for(hold(build(False)), 40)
    assert head + list(hold(build(False)).iterate(state)) == list(hold(build(False)))
    with pytest.warns(RuntimeWarning, match="Pass the pipeline itself"):
        list(hold(build(True)).iterate(state))


def test_texts_that_begin_alike_are_told_apart():
    def build(order):
        return Pipeline(lambda: (f"{'The prompt. ' * 99}{i}" for i in order))

    _, state = run_for(build([0, 1, 2]), 2)
    with pytest.warns(RuntimeWarning, match="replay"):
        list(build([1, 0, 2]).iterate(state))


def test_a_pipeline_that_per_epoch_returns_again_resumes_in_silence():
    def build():
        inner = Pipeline(range(20))
        return Pipeline.per_epoch(lambda _: inner).repeat(2)

    head, state = run_for(build(), 30)
    assert head + list(build().iterate(state)) == [*range(20)] * 2
