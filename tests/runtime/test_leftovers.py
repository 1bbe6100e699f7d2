import io
import itertools
import signal
import threading
import weakref

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import prefetch
from prefetch import DataLoader, Pipeline
from prefetch._runtime import sharing
from prefetch._runtime.reader import Reader
from tests import support
from tests.support import Boom

N = 40


def reused(n=N):
    x = np.zeros((support.DEVICES, 1), np.float32)
    for i in range(n):
        x[:] = i
        yield x


def number(item):
    return int(np.asarray(item).flat[0])


def take(stream, n):
    return [number(item) for item in itertools.islice(stream, n)]


WRAPS = {
    "py_prefetch": prefetch.py_prefetch,
    "through a function": lambda it: prefetch.py_prefetch(lambda: it),
    "copy=True": lambda it: prefetch.py_prefetch(it, copy=True),
    "double_buffer": prefetch.double_buffer,
    "prefetch_to_device": lambda it: prefetch.prefetch_to_device(it, 3, sharding=jax.devices()[0]),
    "on demand": lambda it: prefetch.prefetch_to_device(it, 0),
    "both": lambda it: prefetch.double_buffer(prefetch.py_prefetch(it)),
    "three": lambda it: prefetch.py_prefetch(prefetch.py_prefetch(prefetch.py_prefetch(it, 2))),
}


class Counting:
    def __init__(self):
        self.items = reused()

    def __iter__(self):
        """Documented, and still plain."""
        return self

    def __next__(self):
        return next(self.items)


ITERATORS = {
    "generator": reused,
    "class": Counting,
    "built-in": lambda: map(np.copy, reused()),
    "stream": lambda: prefetch.py_prefetch(reused),
}
visits = st.tuples(
    st.sampled_from(list(WRAPS)),
    st.integers(0, 6),
    st.sampled_from(["close", "drop", "peek", "keep"]),
)


@pytest.mark.parametrize("make", ITERATORS.values(), ids=ITERATORS)
@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(visits, max_size=6))
def test_streams_over_one_iterator_give_each_item_once_and_in_order(make, visits):
    iterator, seen, left_open = make(), [], []
    for name, count, how in visits:
        stream = WRAPS[name](iterator)
        seen += take(stream, count)
        if how == "peek":
            stream.peek()
        if how == "keep":
            left_open.append(stream)
        elif how != "drop":
            stream.close()
        del stream
    assert seen + take(prefetch.py_prefetch(iterator), N) == list(range(N))


@pytest.mark.parametrize("name", ["py_prefetch", "both"])
def test_a_stream_that_a_newer_one_has_taken_over_from_says_so(name):
    generator = reused()
    first = WRAPS[name](generator)
    assert take(first, 2) + take(WRAPS[name](generator), 2) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="newer stream has taken over"):
        next(first)


def test_streams_that_were_made_up_front_share_an_iterator():
    generator = reused()
    first, second = prefetch.py_prefetch(generator), prefetch.py_prefetch(generator)
    assert sorted(take(first, 2) + take(second, N) + take(first, N)) == list(range(N))


def test_a_longer_chain_that_is_still_open_refuses_the_next_stream_and_goes_on():
    generator = (i for i in range(N))
    first = iter(Pipeline(generator).shuffle(4))
    head = next(first)
    with pytest.raises(RuntimeError, match="still open.*Keep the stream"):
        next(prefetch.py_prefetch(generator))
    assert sorted([head, *first]) == list(range(N))


def test_an_item_that_a_dropped_stream_was_still_reading_is_handed_on(gate):
    generator = (gate.block(i) if i == 1 else i for i in range(4))
    assert next(stream := prefetch.py_prefetch(generator)) == 0
    gate.wait_until_reached()
    stream = prefetch.py_prefetch(generator).start()
    support.wait_until(lambda: any(map(support.is_waiting_for_its_turn, support.our_threads())))
    gate.open()
    assert list(stream) == [1, 2, 3]


@pytest.mark.parametrize("name", ["py_prefetch", "both"])
def test_an_error_that_was_read_ahead_is_raised_once_by_the_next_stream(name):
    reached = threading.Event()

    def failing():
        yield from reused(2)
        reached.set()
        raise Boom

    generator = failing()
    with WRAPS[name](generator) as stream:
        assert take(stream, 1) == [0] and reached.wait(support.LIMIT)
    stream = WRAPS[name](generator)
    assert take(stream, 1) == [1]
    with pytest.raises(Boom):
        next(stream)
    assert list(WRAPS[name](generator)) == []


@pytest.mark.parametrize(
    "chain",
    [
        lambda p: p.map(abs).prefetch(),
        lambda p: p.batch(2).prefetch(),
        lambda p: p.shuffle(3),
        lambda p: p.prefetch().filter(bool),
        lambda p: p.map(abs, workers=1),
        lambda p: DataLoader(p, 2, num_workers=1),
        lambda p: prefetch.py_prefetch(p.map(abs).iterate()),
        lambda p: prefetch.py_prefetch(p.map(np.atleast_1d).prefetch_to_device(1, 1).iterate()),
    ],
)
def test_a_longer_chain_that_has_dropped_items_refuses_the_next_stream(chain):
    has_read_ahead = threading.Event()
    generator = (i for i in range(1, N) if i != 4 or has_read_ahead.set() or True)
    with iter(chain(Pipeline(generator))) as stream:
        next(stream), next(stream)
        assert has_read_ahead.wait(support.LIMIT)
        if hasattr(support.buffer_of(stream), "size"):
            support.wait_until_full(stream)
    for again in (prefetch.py_prefetch(generator), iter(chain(Pipeline(generator)))):
        with pytest.raises(RuntimeError, match="never delivered.*Keep the stream"):
            next(again)


@pytest.mark.parametrize(
    ("chain", "count"),
    [
        (lambda p: p.map(abs), 6),
        (lambda p: p.batch(3), 2),
        (lambda p: p.take(6).map(abs).prefetch(), 6),
        (lambda p: p.take(6).filter(lambda i: i < 2).prefetch(), None),
        (lambda p: p.take(6).shuffle(4).batch(4, drop_last=True), None),
    ],
)
def test_a_longer_chain_that_has_dropped_nothing_can_be_followed(chain, count):
    generator = (i for i in range(N))
    with iter(chain(Pipeline(generator))) as stream:
        list(itertools.islice(stream, count))
    assert next(prefetch.py_prefetch(generator)) == 6


def test_a_chain_can_be_followed_after_the_error_that_a_plain_loop_would_get():
    generator = (i for i in range(N))
    with pytest.raises(ZeroDivisionError):
        list(Pipeline(generator).map(lambda i: 1 / (i - 2)).prefetch())
    assert next(prefetch.py_prefetch(generator)) == 3


def leave_early(iterator):
    with prefetch.py_prefetch(iterator) as stream:
        first = next(stream)
        support.wait_until_full(stream)
    return first


def test_an_iterator_that_rewinds_itself_starts_again():
    class Rewinding(Counting):
        def __iter__(self):
            self.items = reused()
            return self

    iterator = Rewinding()
    leave_early(iterator)
    assert take(prefetch.py_prefetch(iterator), N + 1) == list(range(N))


def test_an_iterator_that_may_have_been_rewound_is_refused_but_a_file_at_its_start_is_not():
    file = io.StringIO("".join(f"{i}\n" for i in range(N)))
    leave_early(file)
    with pytest.raises(RuntimeError, match=r"seek\(\).*Keep the stream"):
        next(prefetch.py_prefetch(file))
    file.seek(0)
    assert list(map(int, prefetch.py_prefetch(file))) == list(range(N))


def test_only_undelivered_items_are_kept_and_only_while_the_generator_lives():
    made = []
    generator = (Item(made) for _ in range(N))
    with support.no_gc():
        leave_early(generator)
        support.assert_threads_end()
        assert [i for i, item in enumerate(made) if item()] == [1, 2, 3, 4, 5]
        del generator
        assert not any(item() for item in made)


def test_a_stream_at_the_address_of_a_dead_one_does_not_get_its_items(monkeypatch):
    def address(thing):
        return 0 if isinstance(thing, prefetch.Stream) else id(thing)

    monkeypatch.setattr(sharing, "id", address, raising=False)
    generator = reused()
    leave_early(prefetch.py_prefetch(generator))
    assert list(prefetch.py_prefetch(prefetch.py_prefetch(["other"]))) == ["other"]
    assert take(prefetch.py_prefetch(generator), 2) == [1, 2]


def test_the_next_stream_waits_for_an_inner_one_that_only_a_dropped_stream_holds(gate):
    generator = (i for i in range(N))
    inner = iter(Pipeline(generator).prefetch().map(lambda i: i and gate.block(i)))
    outer = prefetch.py_prefetch(inner)
    assert next(outer) == 0
    gate.wait_until_reached()
    del outer, inner
    stream = prefetch.py_prefetch(generator, timeout=0.05)
    with pytest.raises(TimeoutError):
        next(stream)
    gate.open()
    support.assert_threads_end()
    with pytest.raises(RuntimeError, match="never delivered"):
        next(stream)


def test_a_dropped_stream_does_not_take_staging_away_from_the_next_one(gate):
    inner = prefetch.py_prefetch(gate.block(x) if x.any() else x for x in reused())
    next(stream := prefetch.double_buffer(inner))
    support.wait_until(lambda: any(map(support.is_waiting_for_an_item, support.our_threads())))
    (old,) = [thread for thread in support.our_threads() if "to_device" in thread.name]
    stream = prefetch.double_buffer(inner).start()
    support.wait_until(lambda: any(map(support.is_waiting_for_its_turn, support.our_threads())))
    gate.open()
    old.join()
    assert take(stream, 1) == [1] and inner._reader.memory._outer.feeds_device


def test_ctrl_c_in_a_clean_up_does_not_hold_up_the_next_stream():
    def interrupted():
        try:
            yield from range(N)
        finally:
            raise KeyboardInterrupt

    generator = (i for i in range(N))
    stream = iter(Pipeline.zip([Pipeline(generator), Pipeline(interrupted)]))
    assert next(stream) == (0, 0)
    with pytest.raises(KeyboardInterrupt):
        stream.close()
    assert not sharing._visits  # Every stage was closed all the same.
    assert next(prefetch.py_prefetch(generator, timeout=support.LIMIT)) == 1


def test_ctrl_c_as_a_stream_stops_does_not_hold_up_the_next_one(monkeypatch):
    def interrupt(self):
        monkeypatch.undo()
        raise KeyboardInterrupt

    generator = (i for i in range(N))
    first = prefetch.py_prefetch(generator)
    assert next(first) == 0
    monkeypatch.setattr(Reader, "_unwind", interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.close()
    assert next(prefetch.py_prefetch(generator, timeout=support.LIMIT)) == 1


class Item:
    def __init__(self, made):
        made.append(weakref.ref(self))


def test_a_resume_does_not_keep_the_items_that_it_reads_past():
    made = []
    pipeline = Pipeline(lambda: prefetch.py_prefetch(Item(made) for _ in range(N))).prefetch(1)
    with iter(pipeline) as stream:
        list(itertools.islice(stream, N - 1))
    with pipeline.iterate(stream.state()) as stream:
        next(stream)
        assert len(made) == 2 * N and not any(item() for item in made[N + 10 : -10])


def test_an_iterator_without_weak_references_is_let_go_with_its_stream():
    source = support.Tracked(N)
    iterator = map(abs, source())
    with support.no_gc(), prefetch.py_prefetch(iterator) as stream:
        next(stream)
        del iterator
    assert source.finished == 1


@pytest.mark.parametrize("read", [next, prefetch.Stream.peek])
@pytest.mark.parametrize("cause", [KeyboardInterrupt, TimeoutError])
def test_a_stream_that_only_a_traceback_holds_stops(read, cause, gate):
    def interrupt():
        support.wait_until(lambda: support.is_waiting_for_an_item(threading.main_thread()))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    source = support.Tracked(N, make=gate.block)
    helper = threading.Thread(target=interrupt if cause is KeyboardInterrupt else int)
    helper.start()
    with support.no_gc(), pytest.raises(cause) as kept:
        read(prefetch.py_prefetch(source, timeout=0.01 if cause is TimeoutError else None))
    helper.join()
    gate.open()
    support.assert_threads_end()
    assert kept.value.__traceback__ and source.made == source.finished == 1
