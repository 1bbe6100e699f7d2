"""What every stage must do. A new stage joins with one line in `CHAINS`."""

import contextvars
import os
import threading
import traceback
import weakref

import fsspec
import jax
import numpy as np
import pytest

import prefetch
from prefetch import Collate, DataLoader, Hosts, Pad, Pipeline
from tests import support
from tests.support import Boom, Tracked, read, via_json
from tests.warm import executor, on_processes

N = 11


def double(x):
    return 2 * x


def noisy(x, rng):
    return x + 100 * int(rng.integers(1000))


def text(x):
    return {"t": np.full(1 + x % 4, x + 1)}


def picky(x):
    return 12 // (x % 5)


def size(example):
    return len(example["t"])


def rows(x):
    return {"x": np.full(support.DEVICES, x)}


def several(x):
    yield from range(10 * x, 10 * x + x % 4)


def shuffled(x):
    return Pipeline(range(10 * x, 10 * x + 1 + x % 3)).shuffle(2).random_map(noisy)


def fussy(x):
    yield x
    yield picky(x)


def in_threes(items, total):
    for _, x in zip(range(3), items):
        total += x
        yield from [total] * (x % 3)
    return total


class Lazy:
    """An iterable dataset."""

    def __init__(self, factory):
        self.factory = factory

    def __iter__(self):
        return iter(self.factory() if callable(self.factory) else self.factory)

    def __len__(self):
        return len(self.factory)  # A TypeError for a function, which means "not known".


class Bookmarked:
    """A source with a state of its own."""

    def __init__(self, factory):
        self.factory = factory
        self.count = self.start = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.start = state["count"]

    def __iter__(self):
        start, self.start = self.start, 0
        for count, item in enumerate(self.factory(), 1):
            self.count = count
            if count > start:
                yield item


def from_files(workers):
    """Three shards in memory, each with a bad line."""
    for shard in range(3):
        lines = [b'{"i": %d}' % (10 * shard + i) for i in range(2)]
        fsspec.filesystem("memory").pipe(f"contract/{shard}.jsonl", b"\nbad\n".join(lines))
    options = {"shuffle_files": True, "cycle": 2, "workers": workers, "max_errors": 3}
    return prefetch.read("memory://contract/*.jsonl", **options)


PADDED = Collate({"t": Pad([2, 4])})

# Each takes a factory of small integers, and a number of workers that must not change the output.
CHAINS = {
    "source": lambda f, w: Pipeline(f),
    "copy": lambda f, w: Pipeline(f, copy=True).prefetch(1 + w),
    "prefetch": lambda f, w: Pipeline(f).prefetch(1 + w),
    "map": lambda f, w: Pipeline(f).map(double, workers=w),
    "map skipping": lambda f, w: Pipeline(f).map(picky, workers=w, max_errors=3),
    "random_map": lambda f, w: Pipeline(f).random_map(noisy, workers=w),
    "filter": lambda f, w: Pipeline(f).prefetch(1 + w).filter(lambda x: x % 3),
    "take": lambda f, w: Pipeline(f).prefetch(1 + w).take(7),
    "repeat": lambda f, w: Pipeline(f).random_map(noisy, workers=w).repeat(2),
    "repeat for ever": lambda f, w: Pipeline(f).shuffle(3).repeat().prefetch(1 + w).take(25),
    "shuffle": lambda f, w: Pipeline(f).map(double, workers=w).shuffle(4),
    "shuffle of everything": lambda f, w: Pipeline(f).shuffle(100).prefetch(1 + w),
    "shuffle across epochs": lambda f, w: Pipeline(f).repeat(2).shuffle(5).shuffle(2),
    "batch": lambda f, w: Pipeline(f).batch(3).prefetch(1 + w),
    "batch, dropping": lambda f, w: Pipeline(f).batch(3, drop_last=True),
    "batch, padding": lambda f, w: Pipeline(f).batch(4, pad_last=True),
    "pad_and_mask, shard": lambda f, w: Pipeline(f).batch(3).pad_and_mask(8).shard(),
    "prefetch_to_device": lambda f, w: Pipeline(f).map(rows).prefetch_to_device(w),
    "bucket": lambda f, w: Pipeline(f).map(text).bucket(size, [2, 4], [3, 2], collate_fn=PADDED),
    "pack": lambda f, w: Pipeline(f).map(text, workers=w).pack(5),
    "mix": lambda f, w: Pipeline.mix([Pipeline(f).prefetch(1 + w), Pipeline([-1, -2])], stop="all"),
    "mix, first": lambda f, w: Pipeline.mix([Pipeline(f), Pipeline([-1]).repeat().prefetch(1 + w)]),
    "mix, scheduled": lambda f, w: Pipeline.mix(
        [Pipeline(f).prefetch(1 + w), Pipeline([-1, -2])], lambda n: [9, n], stop="all"
    ).shuffle(3),
    "mix, named": lambda f, w: Pipeline.mix(
        {"b": Pipeline(f).prefetch(1 + w), "a": Pipeline([-1, -2])}, {"a": 1, "b": 3}, stop="all"
    ).shuffle(3),
    "concat": lambda f, w: Pipeline.concat(
        [Pipeline(f).prefetch(1 + w).repeat(2), Pipeline([]), Pipeline([-1, -2]).shuffle(2)]
    ).shuffle(3),
    "skip": lambda f, w: Pipeline(f).map(double, workers=w).skip(2).repeat(2),
    "unbatch": lambda f, w: Pipeline(f).batch(3).prefetch(1 + w).unbatch(),
    "apply": lambda f, w: Pipeline(f).prefetch(1 + w).apply(in_threes, 0),
    "per_epoch": lambda f, w: Pipeline.per_epoch(lambda e: (x + e for x in f())).repeat(2),
    "own_state": lambda f, w: Pipeline(Bookmarked(f), own_state=True).prefetch(1 + w).shuffle(2),
    "flat_map": lambda f, w: Pipeline(f).flat_map(several, workers=w),
    "flat_map skipping": lambda f, w: (
        Pipeline(f).flat_map(fussy, workers=w, max_errors=3).shuffle(3)
    ),
    "interleave": lambda f, w: Pipeline(f).interleave(several, 3, block=2, workers=w),
    "interleave pipelines": lambda f, w: Pipeline(f).interleave(shuffled, 2, workers=w),
    "from_shards": lambda f, w: Pipeline.from_shards(
        lambda shard: Pipeline([-1, -2]) if shard.index % 2 else Pipeline(f).prefetch(1 + w),
        4,
        hosts=Hosts(1, 2),
    ).shuffle(3),
    "zip": lambda f, w: Pipeline.zip(
        [Pipeline(f).prefetch(1 + w), Pipeline(range(4)).shuffle(3).repeat()], strict=False
    ),
    "read": lambda f, w: Pipeline.zip(
        [Pipeline(f).prefetch(1 + w), from_files(w).shuffle(2).repeat()], strict=False
    ),
    "for_host": lambda f, w: Pipeline(f).map(double, workers=w).for_host(Hosts(1, 3)),
    "chunk": lambda f, w: Pipeline(f).map(text, workers=w).chunk(3),
    "pack, by key": lambda f, w: (
        Pipeline(f)
        .map(lambda x: {**text(x), "label": [x]}, workers=w)
        .pack({**dict.fromkeys(text(1), 5), "label": 2})
    ),
    "pack, splitting": lambda f, w: Pipeline(f).map(text, workers=w).pack(2, overflow="split"),
    "cache": lambda f, w: Pipeline(f).prefetch(1 + w).cache().random_map(noisy).repeat(2),
    "stack": lambda f, w: Pipeline(f).batch(2, pad_last=True).prefetch(1 + w).stack(4),
    "stack on the devices": lambda f, w: (
        Pipeline(f).batch(8, pad_last=True).repeat(2).stack(3).shard(axis=1).prefetch_to_device(w)
    ),
    "sync_hosts": lambda f, w: Pipeline(f).batch(3, pad_last=True).prefetch(1 + w).sync_hosts(),
    "DataLoader, iterable": lambda f, w: DataLoader(
        f if isinstance(f, Pipeline) else Lazy(f),
        3,
        num_workers=w,
        processes=False,
        transform=noisy,
    ),
    "DataLoader, sampler": lambda f, w: DataLoader(range(N), 2, sampler=Lazy(f), num_workers=w),
    "map, auto": lambda f, w: Pipeline(f).map(double, workers="auto" if w else 0),
    "flat_map, auto": lambda f, w: Pipeline(f).flat_map(lambda x: [x] * (x % 3), workers="auto"),
    "map, processes": lambda f, w: on_processes(
        Pipeline(f).map, lambda x: 12 // (x % 5), workers=min(w, 2), max_errors=3
    ).shuffle(3),
    "random_map, executor's processes": lambda f, w: Pipeline(f).random_map(
        lambda x, rng: x + rng.random() + np.random.rand(), workers=w, executor=executor()
    ),
    "DataLoader, executor's processes": lambda f, w: DataLoader(
        range(N),
        2,
        sampler=Lazy(f),
        num_workers=w,
        transform=lambda x, _: x + np.random.rand(),
        executor=executor(),
    ),
    "flat_map, processes": lambda f, w: on_processes(
        Pipeline(f).flat_map, lambda x: [(x, np.random.rand())] * (x % 3), workers=min(w, 2)
    ),
    "DataLoader, processes": lambda f, w: on_processes(
        DataLoader,
        range(N),
        2,
        sampler=Lazy(f),
        num_workers=min(w, 2),
        transform=lambda x, _: x + np.random.rand(),
    ),
    "all together": lambda f, w: (
        Pipeline(f)
        .prefetch(1 + w)
        .random_map(noisy, workers=w)
        .shuffle(3)
        .repeat(2)
        .batch(3)
        .pad_and_mask(8)
        .shard()
        .prefetch_to_device(1 + w)
    ),
}
# These read no factory, so they sit out the tests that watch one.
INDEXED = {
    "DataLoader": lambda f, w: DataLoader(
        list(f()), 2, True, num_workers=w, processes=False, transform=noisy
    ),
    "DataLoader, arrays": lambda f, w: DataLoader(
        prefetch.ArrayDataset({"x": np.array(list(f()))}), 4, True, num_workers=w, pad_last=True
    ).repeat(2),
    "DataLoader, weighted": lambda f, w: DataLoader(
        list(f()),
        3,
        weights=range(N),
        num_samples=14,
        num_workers=w,
        processes=False,
        transform=noisy,
    ),
    "DataLoader, split": lambda f, w: DataLoader(
        prefetch.Subset(
            prefetch.ConcatDataset(
                [prefetch.ArrayDataset(np.array(list(f())) + i) for i in (0, N)]
            ),
            range(1, 2 * N, 2),
        ),
        3,
        True,
        num_workers=w,
        processes=False,
    ),
    "skip, indexed": lambda f, w: (
        DataLoader(list(f()), 2, num_workers=w, processes=False)
        .skip(1)
        .for_host(Hosts(0, 2))
        .shuffle(2)
    ),
    "shuffle in full": lambda f, w: (
        Pipeline(list(f())).skip(1).map(double, workers=w).shuffle().repeat(2)
    ),
    "for_host, indexed": lambda f, w: (
        DataLoader(list(f()), None, num_workers=w, processes=False)
        .map(double)
        .for_host(Hosts(1, 3))
    ),
}
# What these give cannot be counted without reading it.
UNSIZED = {
    "unbatch",
    "apply",
    "map skipping",
    "filter",
    "bucket",
    "pack",
    "pack, by key",
    "pack, splitting",
    "chunk",
    "mix, first",
    "mix, scheduled",
    "per_epoch",
    "own_state",
    "flat_map",
    "flat_map skipping",
    "flat_map, auto",
    "flat_map, processes",
    "map, processes",  # It skips.
    "interleave",
    "interleave pipelines",
    "read",
    "sync_hosts",
}
# These are sources themselves, so no buffer of the chain can lie behind them.
CALL_THEIR_FACTORY = {"per_epoch", "own_state", "DataLoader, sampler"}


def case(name, value):
    return pytest.param(value, id=name, marks=pytest.mark.subprocess if "processes" in name else ())


def each_build(builds):
    return pytest.mark.parametrize("build", [case(name, build) for name, build in builds.items()])


def each_name(names):
    return pytest.mark.parametrize("name", [case(name, name) for name in names])


chains = each_build(CHAINS)
every = each_build(CHAINS | INDEXED)
workers = pytest.mark.parametrize("w", [0, 2])


if os.environ.get("PREFETCH_TEST_STAND_IN"):
    pytestmark = pytest.mark.usefixtures("stand_in")


@every
def test_output_is_the_same_for_any_workers_and_buffers(build):
    expected = read(build(Tracked(N), 0))
    assert expected
    for w in (1, 7):
        assert read(build(Tracked(N), w)) == expected


@each_name(CHAINS)
@pytest.mark.parametrize("n", [0, 1, 6, N])
def test_len_is_right_or_refused(name, n):
    pipeline = CHAINS[name](list(range(n)), 1)
    if name in UNSIZED:
        with pytest.raises(TypeError, match="no len"):
            len(pipeline)
    else:
        assert len(pipeline) == len(iter(pipeline)) == len(read(pipeline))


@each_name(sorted((CHAINS | INDEXED).keys() - UNSIZED))
def test_a_resumed_stream_knows_how_many_items_are_left(name):
    def build():
        return CHAINS[name](list(range(N)), 1) if name in CHAINS else INDEXED[name](Tracked(N), 1)

    with iter(build()) as stream:
        for left in reversed(range(len(stream))):
            next(stream)
            assert len(build().iterate(via_json(stream.state()))) == len(stream) == left


@pytest.mark.parametrize("build", INDEXED.values(), ids=INDEXED)
def test_the_len_of_indexed_data_is_right(build):
    pipeline = build(Tracked(N), 1)
    assert len(pipeline) == len(read(pipeline))


@each_name(sorted(CHAINS.keys() - CALL_THEIR_FACTORY))
def test_start_fills_a_buffer_behind_the_stage_and_reads_nothing_itself(name):
    """A source that is a pipeline is part of the chain, so `start` must reach its buffer."""
    build, source = CHAINS[name], Tracked(N)
    with iter(build(Pipeline(source).prefetch(2), 0)) as stream:
        stream.start()
        support.wait_until(lambda: source.made >= 2)
        assert threading.current_thread() not in source.threads
        assert read(stream) == read(build(Tracked(N), 0))


@chains
@workers
def test_the_end_stops_everything(build, w):
    source = Tracked(N)
    stream = iter(build(source, w))
    assert source.opened == 0 and not support.our_threads()
    read(stream)
    support.assert_threads_end()
    assert source.finished == source.opened > 0
    assert list(stream) == []


@chains
@workers
def test_an_empty_source_ends(build, w):
    assert all(item in (-1, -2) for item in read(build(Tracked(0), w)))


@chains
@workers
def test_an_error_at_any_position_comes_in_order_and_stays(build, w):
    whole = read(build(Tracked(N), 0))
    for position in range(7):
        source = Tracked(N, fail_at=position)
        stream, got = iter(build(source, w)), []
        with pytest.raises(Boom) as caught:
            got.extend(map(support.plain, stream))
        assert caught.value is source.error
        assert "__call__" in [frame.name for frame in traceback.extract_tb(caught.tb)]
        serial = []
        with pytest.raises(Boom):
            serial.extend(map(support.plain, build(Tracked(N, fail_at=position), 0)))
        assert got == serial == whole[: len(got)]
        for _ in range(2):
            with pytest.raises(Boom):
                next(stream)
        support.assert_threads_end()
        assert got + read(build(Tracked(N), w).iterate(stream.state())) == whole


@chains
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, GeneratorExit, TimeoutError])
def test_any_base_exception_arrives(build, kind):
    source = Tracked(N, fail_at=2, error=kind())
    stream = iter(build(source, 2))
    for _ in range(2):
        with pytest.raises(kind) as caught:
            list(stream)
        assert caught.value is source.error


@chains
@workers
@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_stopping_at_any_position_leaves_nothing(build, w, how):
    with support.no_gc():
        for position in range(len(read(build(Tracked(N), 0))) + 1):
            source = Tracked(N)
            stream = iter(build(source, w))
            read(stream, position)
            if how == "drop":
                del stream
                support.assert_threads_end()
            else:
                stream.close() if how == "close" else stream.__enter__().__exit__(None, None, None)
                assert not support.our_threads()
                assert list(stream) == []
            assert source.finished == source.opened


@chains
@pytest.mark.parametrize("how", ["end", "close"])
def test_a_stream_that_is_over_lets_go_of_its_source(build, how):
    with support.no_gc():
        source = Tracked(N)
        held = weakref.ref(source)
        stream = iter(build(source, 2))
        del source
        next(stream)
        list(stream) if how == "end" else stream.close()
        support.assert_threads_end()
        assert held() is None


@every
@workers
def test_resume_at_any_position(build, w):
    unbroken = build(Tracked(N), 0)
    whole, second = read(unbroken), read(unbroken)
    for position in range(len(whole) + 1):
        with iter(build(Tracked(N), w)) as stream:
            read(stream, position)
            if position < len(whole):
                stream.peek()
            state = via_json(stream.state())
        assert stream.state() == state
        pipeline = build(Tracked(N), 3 - w)
        resumed = pipeline.iterate(state)
        assert resumed.state() == state
        step = min(1, len(whole) - position)
        assert read(resumed, step) == whole[position : position + step]
        again = pipeline.iterate(via_json(resumed.state()))
        assert read(again) == whole[position + step :]
        resumed.close()
    assert read(pipeline) == second
    assert read(build(Tracked(N), w).iterate(again.state())) == second


@every
def test_several_readers_share_the_items(build):
    stream, got = iter(build(Tracked(N), 2)), []
    readers = [threading.Thread(target=lambda: got.extend(read(stream))) for _ in range(4)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert sorted(map(repr, got)) == sorted(map(repr, read(build(Tracked(N), 0))))


@chains
@workers
def test_the_source_runs_in_the_context_of_the_streams_making(build, w):
    variable, seen = contextvars.ContextVar("variable", default="unset"), set()

    def record(i):
        seen.add((variable.get(), jax.config.jax_default_matmul_precision))
        return i

    token = variable.set("set")
    with jax.default_matmul_precision("highest"):
        stream = iter(build(Tracked(N, make=record), w))
    variable.reset(token)
    read(stream)
    assert seen == {("set", "highest")}


@chains
def test_close_does_not_hang_on_a_stuck_source(build, gate, monkeypatch):
    monkeypatch.setattr("prefetch._runtime.reader.CLOSE_SECONDS", 0.01)
    source = Tracked(N, make=lambda i: gate.block(i) if i == 1 else i)
    stream = iter(build(source, 2))
    reader = threading.Thread(target=list, args=(stream,))
    reader.start()
    gate.wait_until_reached()
    stream.close()
    assert source.finished == 0
    gate.open()
    reader.join()
    support.assert_threads_end()
    assert (source.made, source.finished) == (2, 1)


@each_name(sorted((CHAINS | INDEXED).keys() - {"sync_hosts"}))
def test_what_follows_any_stage_is_sent_from_pinned_memory(name, stand_in):
    def with_array(item):
        return {"text": np.frombuffer(repr(support.plain(item)).encode(), np.uint8)}

    build = (CHAINS | INDEXED)[name]
    expected = read(map(with_array, build(Tracked(N), 0)))
    pipeline = build(Tracked(N), 2).map(with_array)
    assert read(pipeline.prefetch_to_device(sharding=jax.devices()[0])) == expected
    assert stand_in.puts >= len(expected) and stand_in.restaged == 0
    if repr(pipeline).count("to_device") == 0:
        assert stand_in.puts == len(expected) and 0 < stand_in.pins <= 5


@every
def test_the_report_counts_what_was_delivered(build):
    stream = iter(build(Tracked(N), 2))
    assert stream.report().bottleneck is None
    count = len(read(stream))
    report = stream.report()
    assert report.stages[-1].items == count
    assert len({stage.name for stage in report.stages}) == len(report.stages)
    assert stream.report(since=report).stages[-1].items == 0
    for stage in report.stages:
        assert stage.name in str(report) and stage.name.partition(" #")[0].split("/")[-1] in repr(
            stream
        )
        assert report.metrics()[f"{stage.name}/items"] == stage.items
