"""What each plain stage gives, how far it reads ahead, and how runs are numbered."""

import io
import itertools
import threading
import tracemalloc

import jax
import numpy as np
import pytest
import tqdm

import prefetch
from prefetch import DataLoader, Pipeline, prefetch_to_device, py_prefetch
from prefetch._runtime.wakeup import Wakeup
from tests import support
from tests.support import DEVICES, Tracked, read


@pytest.mark.parametrize("size", [1, 2, 5])
def test_short_sources_give_every_item_and_end(size):
    for n in (0, 1, size, size + 1):
        batches = [np.full(DEVICES, i) for i in range(n)]
        for source in (batches, batches.__iter__, iter(batches), map(abs, batches)):
            assert read(py_prefetch(source, size)) == read(batches)
        assert read(prefetch_to_device(batches, size)) == read(batches)
        assert read(prefetch.double_buffer(iter(batches))) == read(batches)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("wrap", [py_prefetch, prefetch_to_device])
def test_an_idle_buffer_holds_exactly_its_size(wrap, size):
    source = Tracked(99, make=lambda i: np.full(DEVICES, i))
    with wrap(source, size).start() as stream:
        for taken in range(3):
            stream.peek()
            support.wait_until_full(stream)
            assert source.made == taken + size
            next(stream)


def test_start_reaches_buffers_anywhere_in_the_chain():
    source = Tracked(99)
    chain = Pipeline(source).prefetch(3).filter(bool).shuffle(2).repeat().take(50).batch(2)
    with iter(Pipeline.mix([chain])).start():
        support.wait_until(lambda: source.made == 3)


def test_the_factory_runs_on_the_named_thread():
    name = next(py_prefetch(lambda: [threading.current_thread().name], thread_name="input"))
    assert name == "input"


def test_a_huge_buffer_allocates_nothing_ahead():
    tracemalloc.start()
    assert sorted(Pipeline(range(3)).prefetch(10**15).shuffle(10**15)) == [0, 1, 2]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_workers_run_at_once_and_keep_the_order():
    barrier, last_done = threading.Barrier(3, timeout=support.LIMIT), threading.Event()

    def backwards(x):
        barrier.wait()
        last_done.set() if x == 2 else last_done.wait(support.LIMIT)
        return x

    assert list(Pipeline(range(3)).map(backwards, workers=3)) == [0, 1, 2]


def test_workers_read_a_bounded_way_ahead_and_refill_when_half_is_gone(monkeypatch):
    def wait(wakeup, *args):
        # With a ring left from earlier, a thread would seem to rest but be about to look again.
        return sleep(wakeup, *args) if wakeup.empty() else wakeup.get()

    sleep = Wakeup.wait
    monkeypatch.setattr(Wakeup, "wait", wait)
    source = Tracked(10**9)
    with iter(Pipeline(source).map(abs, workers=3)).start() as stream:
        for made in (24, 36, 48):
            support.wait_until(lambda made=made: source.made >= made)
            support.wait_until_resting()
            for _ in range(12):
                assert source.made == made
                next(stream)


def test_take_reads_no_more_than_it_gives():
    for n in (0, 3):
        source = Tracked(9)
        assert list(Pipeline(source).take(n)) == list(range(n))
        assert source.made == n


def test_repeat():
    assert list(Pipeline([1, 2]).repeat(2)) == [1, 2, 1, 2]
    assert list(Pipeline([1, 2]).repeat(0)) == []
    assert list(Pipeline([1, 2]).repeat().take(5)) == [1, 2, 1, 2, 1]
    assert list(Pipeline([]).repeat()) == list(Pipeline([]).repeat(10**12)) == []
    passes = iter([[1], [], [3]])
    assert list(Pipeline(lambda: next(passes)).repeat(3)) == [1, 3]


def test_repeating_a_buffer_does_not_pile_up_threads():
    with iter(Pipeline(itertools.count).prefetch().take(1).repeat()) as stream:
        read(stream, 200)
        support.wait_until(lambda: len(support.our_threads()) <= 1)


@pytest.mark.parametrize("make", [lambda: (x for x in [1, 2]), lambda: iter([1, 2])])
@pytest.mark.parametrize("in_factory", [False, True])
def test_a_second_pass_over_an_iterator_is_an_error(make, in_factory):
    iterator = make()
    stream = iter(Pipeline((lambda: iterator) if in_factory else iterator).repeat(2))
    assert read(stream, 2) == [1, 2]
    with pytest.raises(RuntimeError, match="fresh one in a factory"):
        next(stream)
    assert list(Pipeline(make).repeat(3)) == [1, 2] * 3


def test_a_held_pipeline_does_not_keep_a_generator_alive():
    source = Tracked(99)
    pipeline = Pipeline(lambda: map(abs, source())).prefetch()
    with iter(pipeline) as stream:
        next(stream)
    assert source.finished == 1


def test_each_run_is_the_next_epoch_and_chains_share_the_count():
    def root():
        return Pipeline(range(20)).shuffle(20)

    epochs = [list(root().iterate(epoch=epoch)) for epoch in range(9)]
    assert len(set(map(tuple, epochs))) == 9
    pipeline = root()
    assert list(pipeline) == epochs[0]
    assert list(pipeline.prefetch()) == epochs[1]
    assert list(pipeline.repeat(2)) == epochs[2] + epochs[3]
    assert list(py_prefetch(pipeline)) == epochs[4]
    # The buffer reads several epochs ahead, which must not count.
    assert list(pipeline.repeat().prefetch(100).take(21)) == epochs[5] + epochs[6][:1]
    assert list(pipeline) == epochs[7]
    assert list(pipeline.iterate(epoch=1)) == epochs[1]
    assert list(pipeline) == epochs[2]
    assert list(root().repeat(2).repeat(2)) == list(itertools.chain(*epochs[:4]))


def draw(item, rng):
    return (*item, int(rng.integers(2**62)))


def test_no_two_positions_epochs_seeds_or_stages_share_draws():
    def chain(seed=0):
        return Pipeline([()] * 5).random_map(draw, seed=seed).random_map(draw, seed=seed)

    mixed = Pipeline.mix([chain(), chain()], stop="all").random_map(draw)
    values = list(itertools.chain(*chain().repeat(2), *chain(seed=1), *mixed))
    assert len(set(values)) == len(values) == 60
    assert list(chain()) == list(chain())


def test_shuffle_keeps_every_item_and_is_even():
    assert list(Pipeline(range(9)).shuffle(1)) == list(range(9))
    out = list(Pipeline(range(500)).shuffle(10))
    assert sorted(out) == list(range(500)) and all(x < i + 10 for i, x in enumerate(out))
    orders = Pipeline(range(3)).shuffle(3).batch(3, collate_fn=tuple).repeat(3000)
    _, counts = np.unique(list(orders), axis=0, return_counts=True)
    assert len(counts) == 6 and abs(counts - 500).max() < 80


def test_batch():
    numbers = Pipeline(range(5))
    assert read(numbers.batch(3)) == [[0, 1, 2], [3, 4]]
    assert read(numbers.batch(3, drop_last=True)) == [[0, 1, 2]]
    assert read(numbers.batch(3, pad_last=True))[1] == ([3, 4, 4], [1, 1, 0])
    weighted = numbers.map(lambda x: {"w": [x, x]}).batch(3, pad_last=True, mask_key="w")
    assert read(weighted)[1] == {"w": [[3, 3], [4, 4], [0, 0]]}


def test_len_and_tqdm_know_the_total_where_it_is_known():
    pipeline = Pipeline(range(10)).map(abs).batch(4).repeat(2).prefetch()
    stream = iter(pipeline)
    assert len(Pipeline([1]).repeat().take(7)) == 7
    for sized in (pipeline, stream):
        assert tqdm.tqdm(sized, file=io.StringIO()).total == 6
    next(stream)
    assert len(stream) == 5 == len(list(stream))
    for unsized in (Pipeline(list), pipeline.filter(bool), pipeline.repeat(), py_prefetch(list)):
        assert unsized and tqdm.tqdm(unsized, file=io.StringIO()).total is None


def test_repr():
    pipeline = Pipeline(range(3)).map(abs).prefetch()
    assert repr(pipeline) == "<Pipeline source(range) -> map(abs) -> prefetch>"
    stream = iter(pipeline)
    assert repr(stream).endswith("prefetch: not started, 0 delivered>")
    list(stream)
    assert repr(stream).endswith("prefetch: ended, 3 delivered>")


P = Pipeline([1])
BAD_CALLS = {
    "source": lambda: Pipeline(3),
    "buffer_size": lambda: py_prefetch(list, 0),
    "size must be an integer": lambda: P.prefetch(2.5),
    "size must be at least 0": lambda: prefetch_to_device([], -1),
    "timeout must be above": lambda: P.prefetch(timeout=float("nan")),
    "timeout must be a number": lambda: P.prefetch(timeout="1"),
    "timeout needs a thread": lambda: P.prefetch_to_device(0, timeout=1),
    "thread_name": lambda: py_prefetch(list, thread_name=1),
    "fn must be callable": lambda: P.map(None),
    "predicate": lambda: P.filter(3),
    "at most 1024": lambda: P.map(abs, workers=10**9),
    "num_workers must be at most": lambda: DataLoader([1], num_workers=1025),
    "workers must be an integer": lambda: P.map(abs, workers=True),
    "max_errors": lambda: P.map(abs, max_errors=-1),
    "seed": lambda: P.shuffle(2, seed=None),
    "n must be": lambda: P.take(-1),
    "epochs": lambda: P.repeat(-1),
    "epoch must": lambda: P.iterate(epoch=-1),
    "a state or an epoch": lambda: P.iterate({}, epoch=1),
    "drop_last=True or pad_last=True": lambda: P.batch(2, drop_last=True, pad_last=True),
    "mask_key has no effect": lambda: P.batch(2, mask_key="w"),
    "batch_size": lambda: P.pad_and_mask(0),
    "fill": lambda: P.pad_and_mask(2, fill="wrap"),
    "devices": lambda: P.shard(0),
    f"a count up to {DEVICES}": lambda: P.prefetch_to_device(devices=DEVICES + 1),
    "different devices": lambda: P.prefetch_to_device(devices=jax.devices()[:1] * 2),
    "not both": lambda: P.prefetch_to_device(devices=2, sharding=jax.P()),
    "Pass a Device": lambda: P.prefetch_to_device(sharding="data"),
    "needs a mesh": lambda: prefetch_to_device([], sharding=jax.P("data")),
    "sizes must increase": lambda: P.bucket(len, [4, 2], 1),
    "one for each size": lambda: P.bucket(len, [2, 4], [1]),
    "length": lambda: P.pack(0),
    "one or more pipelines": lambda: Pipeline.mix([]),
    "1 weights for 2": lambda: Pipeline.mix([P, P], [1]),
    "not negative": lambda: Pipeline.mix([P, P], [2, -1]),
    "not all 0": lambda: Pipeline.mix([P], [0]),
    "finite": lambda: Pipeline.mix([P], [float("nan")]),
    "stop must be": lambda: Pipeline.mix([P], stop="last"),
    "on_end": lambda: P.sync_hosts("drop"),
    "Make sync_hosts the last": lambda: P.sync_hosts().map(abs).prefetch(),
    r"map\(abs\) would run sync_hosts": lambda: P.sync_hosts().map(abs, workers=1),
    "prefetch_to_device would run": lambda: prefetch_to_device(P.sync_hosts()),
}


@pytest.mark.parametrize(("message", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_a_bad_argument_fails_at_the_call(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
