import collections
import itertools
import json
import tracemalloc

import hypothesis
import pytest
from hypothesis import strategies as st

from prefetch import DataLoader, Hosts, Pipeline
from tests import support
from tests.loader.support import Records
from tests.stages.support import Curriculum, Files, Secretive, Shuffled, orders, run_for
from tests.support import Boom, read

workers = pytest.mark.parametrize("workers", [0, 2])


def in_turns(inputs, cycle, block):
    waiting = collections.deque(map(iter, inputs))
    turns = collections.deque(waiting.popleft() for _ in range(min(cycle, len(waiting))))
    while turns:
        items = list(itertools.islice(turns[0], block))
        yield from items
        if len(items) == block:
            turns.rotate(-1)
        else:
            turns.popleft()
            turns.extend([waiting.popleft()] if waiting else [])


@hypothesis.given(
    st.lists(st.integers(0, 6), max_size=9), st.integers(1, 4), st.integers(1, 3), st.integers(0, 5)
)
def test_interleave_takes_turns_whatever_its_workers(lengths, cycle, block, workers):
    inputs = [[(i, j) for j in range(n)] for i, n in enumerate(lengths)]
    pipeline = Pipeline(inputs).interleave(iter, cycle, block=block, workers=workers)
    assert list(pipeline) == list(in_turns(inputs, cycle, block))
    assert list(Pipeline(inputs).flat_map(iter, workers=workers)) == [*itertools.chain(*inputs)]


@workers
@pytest.mark.parametrize("how", ["end", "close", "drop", "error"])
def test_few_inputs_are_open_at_once_and_all_are_closed(workers, how):
    files = Files(300, fail=(4, 200) if how == "error" else None)
    with support.no_gc():
        stream = iter(Pipeline(range(12)).interleave(files, 3, workers=workers))
        read(stream, 1000)
        if how == "error":
            with pytest.raises(Boom, match="opened from 4"):
                list(stream)
        elif how == "drop":
            del stream
        else:
            list(stream) if how == "end" else stream.close()
        support.assert_threads_end()
        assert not files.open and 3 <= files.most <= 3 + workers


@workers
def test_a_resume_opens_only_the_inputs_that_were_open(workers):
    def build(files, workers):
        return Pipeline(range(50)).interleave(files, 3, workers=workers).take(153)

    _, state = run_for(build(Files(), workers), 152)
    files = Files()
    assert list(build(files, 0).iterate(state)) == list(build(Files(), 0))[-1:]
    assert (files.opened, files.reads) == ([32], 1)


@pytest.mark.parametrize("wrap", [lambda x: x, Pipeline, lambda x: DataLoader(x, None, True)])
def test_an_input_that_is_indexed_or_a_pipeline_jumps_to_its_place(wrap):
    dataset = Records(1000)
    pipeline = Pipeline("ab").flat_map(lambda _: wrap(dataset))
    expected = list(pipeline.iterate(epoch=0))
    _, state = run_for(Pipeline("ab").flat_map(lambda _: wrap(dataset)), 1900)
    dataset.reads.clear()
    assert list(pipeline.iterate(state)) == expected[1900:]
    assert len(dataset.reads) == 100


def test_an_input_that_has_changed_its_length_is_refused():
    for make in (range, lambda n: Pipeline(range(n)), lambda n: iter(range(n))):
        _, state = run_for(Pipeline([0]).flat_map(lambda _, make=make: make(9)), 6)
        with pytest.raises(ValueError, match="data that the state was saved with"):
            next(Pipeline([0]).flat_map(lambda _, make=make: make(4)).iterate(state))


def test_an_input_pipeline_runs_in_its_items_epoch_with_draws_of_its_own():
    def draws(_):
        return Pipeline.per_epoch(lambda epoch: [epoch]).random_map(lambda e, r: (e, r.random()))

    epochs, values = zip(*Pipeline("ab").repeat(2).flat_map(draws))
    assert epochs == (0, 0, 1, 1) and len(set(values)) == 4


@workers
def test_max_errors_skips_the_rest_of_an_input(workers):
    files = Files(3, fail=("b", 1))
    stream = iter(Pipeline("abc").flat_map(files, workers=workers, max_errors=1))
    assert [name for name, _ in stream] == list("aaabccc")
    assert stream.report().stages[-1].skips == 1 and not files.open
    with pytest.raises(TypeError, match="'int' object is not iterable"):
        list(Pipeline([1]).flat_map(abs, workers=workers))


def test_the_inputs_of_two_hosts_and_two_files_have_draws_of_their_own():
    def noise(_):
        loader = DataLoader(range(2), None, transform=lambda _, rng: [rng.random()])
        return loader.random_map(lambda drawn, rng: [*drawn, rng.random()])

    hosts = [Pipeline("abcd").for_host(Hosts(i, 2)).flat_map(noise) for i in range(2)]
    assert len({x for host in hosts for drawn in host for x in drawn}) == 16


def test_an_input_that_cannot_be_resumed_says_so():
    stream = iter(Pipeline([0]).flat_map(lambda _: Pipeline({"a", "b"})))
    next(stream)
    with pytest.raises(ValueError, match="a set"):
        stream.state()


def test_a_deep_state_is_small():
    shards = Pipeline(range(10**4)).shuffle(10**4).repeat().interleave(lambda _: range(30), 8)
    rows = (
        shards.shuffle(100)
        .map(lambda x: {"t": [x] * 9})
        .chunk(16)
        .batch(4)
        .stack(2, drop_last=True)
    )
    assert len(json.dumps(run_for(rows, 300)[1])) < 4000


@pytest.mark.parametrize("make", [Shuffled, lambda: Pipeline(Shuffled())])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_input_gets_the_epoch_of_its_item(make, workers):
    def build():
        return Pipeline([0]).flat_map(lambda _: make(), workers=workers).repeat(3)

    head, state = run_for(build(), 8)
    assert head + list(build().iterate(state)) == orders(0, 1, 2)


def test_an_indexed_input_that_is_open_in_two_epochs_is_read_whole_in_each():
    class Shard(Curriculum):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch
            super().set_epoch(epoch)

    both = Pipeline([Shard()]).repeat(2).interleave(lambda dataset: dataset, 2)
    assert sorted(both) == sorted(orders(0, 1))


@pytest.mark.parametrize("kind", [Shuffled, Secretive])
def test_an_input_keeps_the_epoch_that_its_function_has_set(kind):
    def make(_):
        thing = kind()
        thing.set_epoch(7)
        return thing

    assert list(Pipeline([0]).flat_map(make).repeat(2)) == orders(7, 7)


def test_many_open_inputs_cost_a_later_shuffle_little_memory_and_resume_exactly():
    def build(cycle, buffer):
        files = Pipeline(range(3 * cycle)).interleave(lambda i: range(9 * i, 9 * i + i % 9), cycle)
        return files.shuffle(buffer)

    whole = list(build(20, 30))
    for position in range(0, len(whole), 7):
        head, state = run_for(build(20, 30), position)
        assert head + list(build(20, 30).iterate(state)) == whole

    def bytes_held(buffer):
        tracemalloc.start()
        with iter(build(1000, buffer)) as stream:
            next(stream)
            held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return held

    assert (bytes_held(3000) - bytes_held(1000)) / 2000 < 1500
