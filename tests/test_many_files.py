"""`flat_map`, `interleave`, `for_host`, `zip`, `cache`, and the options of a source."""

import collections
import itertools
import json
import threading
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import ArrayDataset, Collate, DataLoader, Hosts, Pipeline
from tests import support
from tests.support import Boom, Tracked, read
from tests.test_loader import Records
from tests.test_replay import run_for

workers = pytest.mark.parametrize("workers", [0, 2])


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


def test_a_slow_input_does_not_stop_the_others_from_being_read(gate):
    files = Files(10**9)
    paths = Pipeline(range(9))
    stream = iter(paths.interleave(lambda i: files(i) if i else [gate.block()], 4, workers=2))
    reader = threading.Thread(target=stream.peek)
    reader.start()
    support.wait_until(lambda: files.reads == 5 * 128)  # Three of the cycle, and two ahead.
    gate.open()
    reader.join()
    stream.close()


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
    with pytest.raises(TypeError, match="returned int.*use map"):
        list(Pipeline([1]).flat_map(abs, workers=workers))


def test_the_inputs_of_two_hosts_and_two_files_have_draws_of_their_own():
    def noise(_):
        loader = DataLoader(range(2), None, transform=lambda _, rng: [rng.random()])
        return loader.random_map(lambda drawn, rng: [*drawn, rng.random()])

    hosts = [Pipeline("abcd").for_host(Hosts(i, 2)).flat_map(noise) for i in range(2)]
    assert len({x for host in hosts for drawn in host for x in drawn}) == 16


def test_an_input_that_refills_an_array_ahead_of_its_reader_warns():
    def refilling(_):
        buffer = np.zeros(2)
        for buffer[:] in range(5):
            yield buffer

    with pytest.warns(RuntimeWarning, match="An input overwrote.*copy=True"):
        list(Pipeline([0]).flat_map(refilling, workers=1))
    copied = Pipeline([0]).interleave(lambda x: Pipeline(refilling(x), copy=True), workers="auto")
    assert [array[0] for array in list(copied)] == [0, 1, 2, 3, 4]


def test_an_input_that_cannot_be_resumed_says_so():
    stream = iter(Pipeline([0]).flat_map(lambda _: Pipeline({"a", "b"})))
    next(stream)
    with pytest.raises(ValueError, match="a set"):
        stream.state()


def test_hosts_that_may_have_come_apart_are_warned():
    files = Pipeline(range(8)).shuffle(8).for_host(Hosts(0, 2))
    list(files), list(files), next(iter(files))
    with pytest.warns(RuntimeWarning, match=r"cut short.*iterate\(epoch=n\)"):
        list(files)
    records = Pipeline(lambda: iter(range(8))).map(lambda x: 1 / x, max_errors=1)
    with pytest.warns(RuntimeWarning, match="before for_host has skipped"):
        list(records.for_host(Hosts(0, 2)))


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


SPLIT = {
    "list": lambda data: Pipeline(list(range(len(data)))).map(data.__getitem__),
    "dataset": Pipeline,
    "buffered": lambda data: Pipeline(data).prefetch(),
    "loader": lambda data: DataLoader(data, None, True, num_workers=2),
    "batches": lambda data: DataLoader(data, 2, True),
}


@pytest.mark.parametrize("build", SPLIT.values(), ids=SPLIT)
@pytest.mark.parametrize("n", [0, 2, 13])
def test_for_host_reads_nothing_of_the_other_hosts_indexed_data(build, n):
    everything = read(build(Records(n)))
    for index in range(3):
        data = Records(n)
        pipeline = build(data).for_host(Hosts(index, 3))
        own = read(pipeline)
        assert own == everything[index::3] and len(pipeline) == len(own)
        assert sorted(data.reads) == sorted(i for item in own for i in np.ravel(item["i"]))


@pytest.mark.parametrize("source", [range(40), lambda: iter(range(40))], ids=["indexed", "stream"])
def test_a_split_by_record_resumes_on_another_number_of_hosts(source):
    runs = [run_for(Pipeline(source).for_host(Hosts(i, 2)).batch(3), 2) for i in range(2)]
    got = [x for head, _ in runs for batch in head for x in batch]
    for index in range(3):
        pipeline = Pipeline(source).for_host(Hosts(index, 3)).batch(3)
        got += [x for batch in read(pipeline.iterate(runs[index % 2][1])) for x in batch]
    assert sorted(got) == list(range(40))


def test_a_split_by_file_resumes_only_on_its_own_host():
    def build(hosts):
        return Pipeline(range(9)).for_host(hosts).interleave(range)

    _, state = run_for(build(Hosts(0, 2)), 3)
    for hosts in (Hosts(1, 2), Hosts(0, 3)):
        with pytest.raises(ValueError, match="from host 0 of 2 to host.*start of an epoch"):
            build(hosts).iterate(state)
    with pytest.raises(ValueError, match="for_host"):
        DataLoader(range(4), None, hosts=Hosts(0, 2))


def test_hosts_make_their_own_draws_for_their_own_items():
    hosts = [Pipeline(range(8)).for_host(Hosts(i, 2)) for i in range(2)]
    assert len({x for p in hosts for x in p.random_map(lambda _, rng: rng.random())}) == 8


def test_zip_keeps_each_inputs_epoch_and_position():
    epochs = Pipeline.per_epoch(lambda epoch: [epoch] * 2)
    pipeline = Pipeline.zip([epochs.repeat(3), Pipeline.per_epoch(lambda epoch: [epoch] * 6)])
    assert list(pipeline) == [(0, 0), (0, 0), (1, 0), (1, 0), (2, 0), (2, 0)]
    assert next(iter(pipeline)) == (3, 3)


@pytest.mark.parametrize(("lengths", "short", "long"), [((2, 3), 0, 1), ((3, 2), 1, 0)])
def test_zip_refuses_unequal_lengths_unless_told_not_to(lengths, short, long):
    inputs, got = [Pipeline(range(n)) for n in lengths], []
    with pytest.raises(ValueError, match=f"Input {short} of zip has ended, but input {long}"):
        got.extend(Pipeline.zip(inputs))
    assert got == list(Pipeline.zip(inputs, strict=False)) == [(0, 0), (1, 1)]


def test_cache_serves_only_a_pass_that_ran_to_its_end():
    source = Tracked(5, fail_at=3)
    cached = Pipeline(source).cache()
    assert list(cached.take(2)) == [0, 1]
    with pytest.raises(Boom):
        list(cached)
    source.fail_at = None
    assert list(cached.repeat(3)) == [0, 1, 2, 3, 4] * 3 == [*cached, *cached, *cached]
    assert source.opened == 3


def test_cache_is_not_changed_by_a_later_stage_or_by_a_source_that_refills():
    def refilling():
        buffer = np.zeros(2)
        for i in range(3):
            buffer[:] = i
            yield {"x": buffer, "tags": [i]}

    def in_place(item):
        item["x"] += 1
        item["tags"].append(None)
        return item.pop("x").tolist(), len(item["tags"])

    passes = Pipeline(refilling, copy=True).cache().map(in_place).repeat(3)
    assert list(passes) == [([i + 1] * 2, 2) for i in range(3)] * 3


def test_cache_copies_and_counts_objects_of_any_class():
    def in_place(item):
        item.count += 1
        return item.count

    objects = Pipeline(lambda: [SimpleNamespace(count=0, x=np.zeros(999))])
    assert list(objects.cache().map(in_place).repeat(3)) == [1, 1, 1]
    with pytest.raises(ValueError, match="max_bytes"):
        list(objects.cache(max_bytes=5000))


def test_cache_copies_what_an_array_of_objects_or_a_skipped_field_holds():
    def grow(field):
        field[0].append(1)
        return len(field[0])

    lists = np.empty(1, object)
    lists[0] = []
    skipped = Pipeline([{"x": []}]).batch(1, collate_fn=Collate({"x": "skip"}))
    assert list(Pipeline([lists]).cache().map(grow).repeat(3)) == [1, 1, 1]
    assert list(skipped.cache().map(lambda batch: grow(batch["x"])).repeat(3)) == [1, 1, 1]


def test_a_cache_that_is_filled_again_in_a_later_epoch_has_the_weights_of_its_own():
    def build(weights):
        inputs = [Pipeline(range(8)), Pipeline(range(100, 110))]
        with pytest.warns(RuntimeWarning, match="freezes"):
            return Pipeline.mix(inputs, weights, seed=37, stop="all").cache().shuffle(6).repeat(2)

    first, state = run_for(build([1, 9]), 3)
    second, state = run_for(build([1, 1]), 17, state)
    rest = list(build([9, 1]).iterate(state))
    assert sorted(first + second + rest) == sorted([*range(8), *range(100, 110)] * 2)


def test_cache_has_a_limit_and_warns_of_frozen_draws():
    arrays = Pipeline([np.zeros(100, np.uint8)] * 5)
    assert len(list(arrays.cache(max_bytes=500))) == 5
    with pytest.raises(ValueError, match="item 4.*500 bytes.*max_bytes=499"):
        list(arrays.cache(max_bytes=499))
    with pytest.raises(ValueError, match="endless"):
        arrays.repeat().cache()
    for random in (arrays.shuffle(2), arrays.random_map(max), DataLoader([1], shuffle=True)):
        with pytest.warns(RuntimeWarning, match="freezes the random draws"):
            random.cache()


def test_a_resumed_cache_has_the_pass_that_the_saved_run_had():
    def build():
        return Pipeline.per_epoch(lambda epoch: range(10 * epoch, 10 * epoch + 4)).cache()

    pipeline = build()
    assert list(pipeline.iterate(epoch=2)) == [20, 21, 22, 23]
    for taken in (0, 2):
        _, state = run_for(pipeline, taken)
        assert list(build().iterate(state)) == [20, 21, 22, 23][taken:]


def test_a_length_is_checked_at_the_end():
    assert len(Pipeline(Tracked(5), length=5).batch(2)) == 3
    _, state = run_for(Pipeline(Tracked(5), length=5), 3)
    assert list(Pipeline(Tracked(5), length=5).iterate(state)) == [3, 4]
    for length, message in ((4, "more items than length=4"), (6, "after 5 items, but length=6")):
        with pytest.raises(ValueError, match=message):
            list(Pipeline(Tracked(5), length=length))
    with pytest.raises(ValueError, match="has 2 items, but length=3"):
        iter(Pipeline([1, 2], length=3))


class Counter:
    """An iterator with a state, in the manner of grain's."""

    def __init__(self, extra=None):
        self.count = self.reads = self.states = 0
        self.extra = extra

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        self.reads += 1
        return self.count

    def get_state(self):
        self.states += 1
        return {"count": np.int64(self.count), "extra": self.extra}

    def set_state(self, state):
        self.count = state["count"]


def test_own_state_is_the_callers_position_and_is_taken_seldom():
    source = Counter()
    with iter(Pipeline(source, own_state=True).prefetch(1000)) as stream:
        read(stream, 5000)
        support.wait_until_full(stream)
        state = stream.state()
    assert source.states < 50
    source = Counter()
    assert next(Pipeline(source, own_state=True).iterate(state)) == 5001
    assert source.reads <= 256


def test_a_source_with_a_state_that_does_not_start_again_from_its_beginning_warns():
    source = Counter()
    pipeline = Pipeline(lambda: source, own_state=True).shuffle(3)
    with pytest.warns(RuntimeWarning, match="replay of source.*differs"):
        next(pipeline.iterate(run_for(pipeline, 1)[1]))


@pytest.mark.parametrize(
    ("extra", "reason"),
    [(np.ones(2), r"\['extra'\] is of type ndarray"), ([{1: 2}], r"\[0\] has the key 1")],
)
def test_a_state_that_json_cannot_hold_is_refused_with_the_reason(extra, reason):
    stream = iter(Pipeline(Counter(extra), own_state=True))
    assert read(stream, 2) == [1, 2]
    with pytest.raises(ValueError, match=f"JSON cannot hold.*{reason}"):
        stream.state()
    with pytest.raises(TypeError, match="list has neither"):
        list(Pipeline([1], own_state=True))


def test_a_source_that_is_read_by_index_jumps_and_hides_no_index_error():
    with pytest.raises(IndexError, match="bad record"):
        list(Pipeline(Records(1000, {37}, IndexError)))
    dataset = ArrayDataset(np.arange(9))
    assert read(Pipeline(dataset).iterate(run_for(Pipeline(dataset), 7)[1])) == [7, 8]


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": "auto"}])
def test_an_index_error_does_not_end_an_input_and_the_input_is_closed(options):
    closed = []

    class Shard:
        def __len__(self):
            return 9

        def __getitem__(self, i):
            return [0, 1, 2][i]

        def close(self):
            closed.append(self)

    got = []
    with pytest.raises(IndexError):
        got.extend(Pipeline([0]).flat_map(lambda _: Shard(), **options))
    support.assert_threads_end()
    assert got == [0, 1, 2] and len(closed) == 1


@pytest.mark.parametrize("workers", [0, "auto"])
def test_a_column_named_close_is_not_called(workers):
    prices = np.rec.fromarrays([[1, 2]], names="close")
    assert [x.close for x in Pipeline([0]).flat_map(lambda _: prices, workers=workers)] == [1, 2]
