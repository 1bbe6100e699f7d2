import contextlib
import dataclasses
import itertools
import os
import signal
import threading
import traceback

import numpy as np
import pytest

import prefetch
from prefetch import DataLoader, Pipeline, prefetch_to_device, py_prefetch
from prefetch._runtime.epochs import stage_of
from prefetch._runtime.scope import Place, Scope, StreamContext
from prefetch._runtime.stage import StreamLayout
from tests import support
from tests.runtime.support import fail, row
from tests.support import Boom, Tracked


def firsts(batches):
    return [int(np.ravel(batch)[0]) for batch in batches]


# Each ends in a buffer. The timeout is on it, or further up.
TIMED = {
    "py_prefetch": lambda f, t: py_prefetch(f, timeout=t),
    "device": lambda f, t: prefetch_to_device(f, timeout=t),
    "nested, outer": lambda f, t: prefetch_to_device(py_prefetch(f), timeout=t),
    "nested, inner": lambda f, t: prefetch_to_device(py_prefetch(f, timeout=t)),
    "chain": lambda f, t: iter(
        Pipeline(f).prefetch(timeout=t).map(abs, workers=2).prefetch_to_device()
    ),
    "loader": lambda f, t: iter(DataLoader(f, None, num_workers=2, timeout=t).prefetch_to_device()),
}
timed = pytest.mark.parametrize("build", TIMED.values(), ids=TIMED)


def test_a_traceback_does_not_grow_with_each_raise():
    stream, depths = py_prefetch(Tracked(1, fail_at=0)), set()
    for _ in range(3):
        with pytest.raises(Boom) as caught:
            next(stream)
        depths.add(len(traceback.extract_tb(caught.tb)))
    assert len(depths) == 1


def test_an_exception_that_is_false_is_still_an_error():
    class Empty(Exception):
        def __len__(self):
            return 0

    with pytest.raises(Empty):
        list(Pipeline(Tracked(3, 1, Empty())).prefetch().map(abs).prefetch())


def test_one_exception_object_in_two_streams_does_not_end_the_other():
    error = Boom()
    skipping = iter(Pipeline(range(4)).map(lambda x: x or fail(error), max_errors=1))
    assert next(skipping) == 1
    with pytest.raises(Boom):
        list(Pipeline([error]).map(fail))
    assert list(skipping) == [2, 3]


def test_close_wakes_every_waiting_reader(gate):
    stream, ends = py_prefetch(lambda: [gate.block()]), []
    readers = [threading.Thread(target=lambda: ends.append(list(stream))) for _ in range(3)]
    for reader in readers:
        reader.start()
    gate.wait_until_reached()
    closer = threading.Thread(target=stream.close)
    closer.start()
    for reader in readers:
        reader.join()
    assert ends == [[], [], []]
    gate.open()
    closer.join()


@timed
def test_a_timeout_shows_the_stuck_thread_and_loses_nothing(build, gate):
    def slow(i):
        return row(gate.block(i) if i == 0 else i)

    def next_timeout():
        with pytest.raises(TimeoutError) as caught:
            next(stream)
        return str(caught.value)

    stream = build(Tracked(6, make=slow), 0.05).start()
    gate.wait_until_reached()
    # After a slow start, a timeout from before the gate may still be queued.
    support.wait_until(lambda: "in slow" in next_timeout())
    for _ in range(3):
        with pytest.raises(TimeoutError, match=r"0.05 s for an item from source\(") as caught:
            next(stream)
    assert "in slow" in str(caught.value)
    gate.open()
    got = []
    while len(got) < 6:
        try:
            got.append(next(stream))
        except TimeoutError:  # So short a limit may also pass on a busy machine.
            continue
    assert firsts(got) == [0, 1, 2, 3, 4, 5]


def test_a_timeout_names_a_stuck_worker(gate):
    stream = iter(Pipeline([1]).map(gate.block, workers=2).prefetch(timeout=0.05)).start()
    gate.wait_until_reached()
    support.wait_until(lambda: any(map(support.is_waiting_for_an_item, support.our_threads())))
    with pytest.raises(TimeoutError, match=r"(?s)from map\(block\).*map\(block\) worker.*in block"):
        next(stream)
    gate.open()


def test_a_timeout_fails_a_stream_that_does_not_end_in_a_buffer(gate):
    stream = iter(Pipeline(lambda: [gate.block(1)]).prefetch(timeout=0.01).map(abs))
    with pytest.raises(TimeoutError) as first:
        next(stream)
    gate.open()
    with pytest.raises(TimeoutError) as second:
        next(stream)
    assert second.value is first.value


def interrupt_a_wait(stream, gate):
    main = threading.current_thread()

    def press():
        gate.wait_until_reached()
        support.wait_until(lambda: support.is_waiting_for_an_item(main))
        signal.pthread_kill(main.ident, signal.SIGINT)

    presser = threading.Thread(target=press)
    presser.start()
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    presser.join()


@timed
def test_ctrl_c_interrupts_a_wait_and_loses_nothing(build, gate):
    stream = build(Tracked(4, make=lambda i: row(gate.block(i))), None).start()
    interrupt_a_wait(stream, gate)
    gate.open()
    assert firsts(stream) == [0, 1, 2, 3]


def test_ctrl_c_fails_a_stream_that_does_not_end_in_a_buffer(gate):
    stream = iter(Pipeline(Tracked(4, make=gate.block)).prefetch().map(abs)).start()
    interrupt_a_wait(stream, gate)
    gate.open()
    with pytest.raises(KeyboardInterrupt):
        next(stream)


def test_ctrl_c_at_any_moment_loses_nothing():
    def handler(_, frame):
        while frame and frame.f_code is not prefetch.Stream.__next__.__code__:
            frame = frame.f_back
        if frame:
            raise KeyboardInterrupt

    source, got, interruptions = itertools.count(), [], 0
    stream = py_prefetch(lambda: source, 3).start()
    signal.signal(signal.SIGVTALRM, handler)
    try:
        with support.no_gc():  # Python swallows what is raised in JAX's hook on a collection.
            signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4, 1e-4)
            while interruptions < 100:
                try:
                    got.extend(itertools.islice(stream, 100))
                except KeyboardInterrupt:
                    interruptions += 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, lambda *_: None)  # One still on its way would kill us.
    assert got == list(range(len(got)))
    assert stream.state()["position"][0] == len(got)
    other = threading.Thread(target=stream.peek, daemon=True)  # No lock was left held.
    other.start()
    other.join(support.LIMIT)
    assert not other.is_alive()


def test_a_signal_handler_may_save_and_close_during_a_wait(gate, monkeypatch):
    monkeypatch.setattr("prefetch._runtime.reader.CLOSE_SECONDS", 0.01)
    stream, states = py_prefetch(Tracked(4, make=lambda i: gate.block(i) if i else i)), []
    next(stream)
    before = signal.signal(
        signal.SIGUSR1, lambda *_: (states.append(stream.state()), stream.close())
    )
    main = threading.current_thread()

    def send():
        support.wait_until(lambda: support.is_waiting_for_an_item(main))
        os.kill(os.getpid(), signal.SIGUSR1)

    sender = threading.Thread(target=send)
    sender.start()
    assert list(stream) == []
    sender.join()
    signal.signal(signal.SIGUSR1, before)
    assert list(Pipeline(Tracked(4)).iterate(states[0])) == [1, 2, 3]


def test_many_readers_each_get_their_own_items_and_all_see_the_error():
    stream, shares = py_prefetch(Tracked(5000, fail_at=5000)), [[] for _ in range(4)]

    def consume(share):
        try:
            share.extend(stream)
        except Boom:
            share.append(5000)

    readers = [threading.Thread(target=consume, args=(share,)) for share in shares]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert sorted(itertools.chain(*shares)) == [*range(5000), *[5000] * 4]
    assert all(share == sorted(share) for share in shares)


@timed
def test_dropping_after_a_timeout_needs_no_cycle_collector(build, gate):
    source = Tracked(10**9, make=lambda i: row(gate.block(i)))
    with support.no_gc():
        stream = build(source, 0.01).start()
        gate.wait_until_reached()
        with contextlib.suppress(TimeoutError):
            next(stream)
        del stream
        gate.open()
        support.assert_threads_end()
    assert source.finished == 1


def test_a_timeout_is_not_kept_for_a_later_wait(gate, monkeypatch):
    def item_arrives(*_):
        gate.open()
        support.wait_until(lambda: support.buffer_of(stream).items)
        return ""

    monkeypatch.setattr("prefetch._runtime.threads.stacks", item_arrives)
    stream = py_prefetch(Tracked(1, make=gate.block), timeout=0.01)
    with pytest.raises(TimeoutError):
        next(stream)
    assert next(stream) == 0 and not support.buffer_of(stream)._stalls


def test_an_exception_that_takes_no_note_still_arrives():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    try:
        list(DataLoader([Frozen()], transform=lambda error, _: fail(error)))
    except Exception as error:
        kind = type(error)
    assert kind is Frozen


def test_a_source_that_reads_its_own_stream_gets_an_error():
    stream = iter(Pipeline(lambda: [stream.peek()]))
    with pytest.raises(RuntimeError, match="inside a read of its own"):
        next(stream)


def test_a_finaliser_leaves_closing_to_the_thread_that_reads():
    """On free-threaded Python it runs on the thread that opened the stage, at any moment."""
    source = Tracked(5)
    context = StreamContext()
    scope = Scope(context, StreamLayout(stage_of(Pipeline(source)), context, Place()).root)
    pairs = scope.open((0,))
    next(pairs)
    del pairs
    assert source.finished == 0
    scope.close()
    assert source.finished == 1


def test_the_end_moves_the_state_only_once_it_is_reported():
    stream = py_prefetch([1])
    next(stream)
    before = stream.state()
    with pytest.raises(StopIteration):
        stream.peek()
    assert stream.state() == before and before["epoch"] == 0
    assert list(stream) == []
    assert (stream.state()["epoch"], stream.state()["position"]) == (1, [])


def test_state_does_not_wait_for_a_reader_or_a_thread(gate):
    stream = py_prefetch(Tracked(2, make=gate.block), timeout=0.01).start()
    gate.wait_until_reached()
    with stream._reader._lock:
        assert stream.state()["position"] == []
    gate.open()
