"""Errors, stopping and waiting, beyond what the contract suite checks for every stage."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import signal
import sys
import threading
import traceback
import weakref

import numpy as np
import pytest

import prefetch
from prefetch import DataLoader, Pipeline, prefetch_to_device, py_prefetch
from prefetch._runtime import threads
from prefetch._runtime.epochs import stage_of
from prefetch._runtime.scope import Place, Run, Scope
from prefetch._runtime.stage import RunLayout
from tests import support
from tests.support import DEVICES, Boom, Tracked, read


class Item:
    pass


def row(i):
    return np.full(DEVICES, i)


def firsts(batches):
    return [int(np.ravel(batch)[0]) for batch in batches]


def fail(error):
    raise error


class Failing:
    def __init__(self, error):
        self.error = error

    def __call__(self):
        fail(self.error)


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


@pytest.mark.parametrize("factory", [Failing, lambda error: functools.partial(fail, error)])
def test_an_error_in_any_kind_of_factory_arrives_with_its_frames(factory):
    error = Boom()
    stream = prefetch_to_device(py_prefetch(factory(error)))
    with pytest.raises(Boom) as caught:
        next(stream)
    assert caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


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


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", [Boom, KeyboardInterrupt, SystemExit])
def test_an_error_in_a_mapped_function_comes_after_the_items_before_it(workers, kind):
    error, got = kind(), []
    stream = iter(Pipeline(range(99)).map(lambda x: fail(error) if x == 5 else x, workers=workers))
    with pytest.raises(kind) as caught:
        got.extend(stream)
    assert got == [0, 1, 2, 3, 4] and caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


def test_a_later_error_waits_for_an_earlier_slow_item():
    failed = threading.Event()

    def fn(x):
        if x == 1:
            failed.set()
            raise Boom
        return failed.wait(support.LIMIT)

    stream = iter(Pipeline(range(2)).map(fn, workers=2))
    assert next(stream) is True
    with pytest.raises(Boom):
        next(stream)


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(stop).prefetch(),
        Pipeline([1]).map(stop),
        Pipeline([1]).map(stop, workers=2),
        Pipeline([1]).random_map(stop),
        Pipeline([1]).filter(stop),
        Pipeline([1]).batch(1, collate_fn=stop),
        Pipeline([1]).bucket(stop, [1], 1),
        DataLoader([1], transform=stop),
        DataLoader([1], collate_fn=stop, num_workers=1),
        DataLoader([1], worker_init_fn=stop, num_workers=1),
        DataLoader(lambda: [1], worker_init_fn=stop, num_workers=1),
    ],
    ids=repr,
)
def test_stop_iteration_from_a_function_is_not_an_end(pipeline):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pipeline)


@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_skips_logs_and_counts_that_many(workers, caplog):
    pipeline = Pipeline([1, 0, 2, 0, 3, 0, 6]).map(lambda x: 6 // x, workers=workers, max_errors=2)
    stream, got = iter(pipeline), []
    with caplog.at_level(logging.WARNING), pytest.raises(ZeroDivisionError, match="max_errors=2"):
        got.extend(stream)
    assert got == [6, 3, 2]
    assert stream.report().stages[-1].skips == 2
    assert caplog.text.count("ZeroDivisionError") == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_covers_only_exceptions_of_its_own_function(workers):
    with pytest.raises(Boom):
        list(Pipeline(Tracked(3, fail_at=1)).map(abs, workers=workers, max_errors=9))
    with pytest.raises(SystemExit):
        list(Pipeline([SystemExit()]).map(fail, workers=workers, max_errors=9))


def test_one_exception_object_in_two_streams_does_not_end_the_other():
    error = Boom()
    skipping = iter(Pipeline(range(4)).map(lambda x: x or fail(error), max_errors=1))
    assert next(skipping) == 1
    with pytest.raises(Boom):
        list(Pipeline([error]).map(fail))
    assert list(skipping) == [2, 3]


@pytest.mark.parametrize("how", ["close", "drop", "error", "take"])
def test_stopping_frees_the_items_and_finishes_the_generator_on_its_thread(how):
    items = weakref.WeakSet()

    def make(_):
        items.add(item := Item())
        return item

    source = Tracked(100, make=make)
    with support.no_gc():
        pipeline = Pipeline(source()).prefetch(9).map(lambda x: x, workers=2).shuffle(5)
        count = itertools.count()
        pipeline = pipeline.filter(lambda x: how != "error" or 1 / (2 - next(count)))
        stream = iter(pipeline.take(3).prefetch(1))
        next(stream)
        if how == "close":
            stream.close()
        elif how == "drop":
            del stream
        elif how == "take":
            assert len(list(stream)) == 2
        else:
            with pytest.raises(ZeroDivisionError):
                list(stream)
        support.assert_threads_end()
        assert len(items) == (how == "error")  # The failed call's own argument.
    assert source.finished == 1
    assert len(source.threads) == 1 and threading.current_thread() not in source.threads


def test_closing_nested_calls_stops_the_inner_thread_before_it_returns():
    for _ in range(30):
        source = Tracked(100, make=row)
        stream = prefetch_to_device(py_prefetch(py_prefetch(source)))
        next(stream)
        stream.close()
        assert not support.our_threads() and source.finished == 1


def test_a_generator_that_the_caller_holds_can_be_read_on():
    source = Tracked(20)
    generator = source()
    with py_prefetch(generator, 3) as stream:
        assert next(stream) == 0
        support.wait_until_full(stream)
    assert source.finished == 0
    assert next(generator) == 4
    assert list(py_prefetch(generator)) == list(range(5, 20))


def test_a_full_buffer_reads_no_more_while_a_cancel_is_on_its_way_to_the_source():
    def hold_up_the_cancel():
        if threading.current_thread() is not producer:
            producer.join(support.LIMIT)

    generator = Tracked(20)()
    with py_prefetch(generator, 3).start() as stream:
        support.wait_until_full(stream)
        (producer,) = support.our_threads()
        support.buffer_of(stream)._scope.on_cancel(hold_up_the_cancel)
    assert list(generator) == list(range(3, 20))


def test_a_thread_that_starts_another_as_it_ends_leaves_none_unseen(gate, monkeypatch):
    group, last_moment = threads.ThreadGroup(), threading.Event()
    group.spawn("first", lambda: (last_moment.wait(), group.spawn("second", gate.block)))
    (first,) = group.alive()

    def is_alive():
        if threading.current_thread() is not first:
            last_moment.set()
            first.join()
        return threading.Thread.is_alive(first)

    monkeypatch.setattr(first, "is_alive", is_alive)
    assert [thread.name for thread in group.alive()] == ["second"]
    gate.open()


def test_a_held_stream_survives_the_one_that_wrapped_it():
    inner = py_prefetch(range(50))
    with py_prefetch(inner, 2) as outer:
        next(outer)
        support.wait_until_full(outer)
    assert list(inner) == list(range(3, 50))


def test_a_new_stream_waits_for_a_dropped_one_to_leave_the_generator(gate):
    generator = Tracked(4, make=lambda i: gate.block(i) if i == 1 else i)()
    first = py_prefetch(generator).start()
    gate.wait_until_reached()
    del first  # This returns though the thread is stuck.
    second = py_prefetch(generator, thread_name="second").start()
    (thread,) = [thread for thread in support.our_threads() if thread.name == "second"]
    support.wait_until(lambda: support.is_waiting_for_its_turn(thread))
    gate.open()
    assert list(second) == [2, 3]


def test_close_logs_a_stuck_thread_once_which_ends_when_the_source_returns(gate, caplog):
    stream = py_prefetch(lambda: [gate.block()], thread_name="stuck one").start()
    gate.wait_until_reached()
    stream.close()
    stream.close()
    assert (
        len(caplog.records) == 1
        and "Thread 'stuck one'" in caplog.text
        and "in block" in caplog.text
    )
    assert len(support.our_threads()) == 1
    assert list(stream) == []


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


@pytest.mark.parametrize("threaded", [False, True])
def test_a_source_may_close_its_own_stream(threaded):
    source = Tracked(9, make=lambda i: stream.close() if i == 0 else i)
    stream = py_prefetch(source) if threaded else iter(Pipeline(source))
    assert len(list(stream)) <= 1
    support.assert_threads_end()
    assert (source.made, source.finished) == (1, 1)


def test_close_stops_a_filter_that_never_yields():
    source = Tracked(10**12)
    stream = iter(Pipeline(source).filter(lambda _: False).prefetch()).start()
    support.wait_until(lambda: source.made)
    stream.close()
    assert not support.our_threads()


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


@pytest.mark.parametrize("allowed", range(4))
def test_a_thread_that_cannot_start_is_an_error_that_leaves_nothing(allowed, monkeypatch):
    start, count = threading.Thread.start, itertools.count()

    def scarce(thread):
        return start(thread) if next(count) < allowed else fail(RuntimeError("can't start"))

    monkeypatch.setattr(threading.Thread, "start", scarce)
    source = Tracked(99)
    stream = iter(Pipeline(source).map(abs, workers=2).prefetch())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="can't start"):
            read(stream)
    support.assert_threads_end()
    assert source.finished == source.opened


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


HOLDERS = {
    "factory": py_prefetch,
    "generator": lambda f: py_prefetch(f()),
    "sampler": lambda f: iter(DataLoader(range(9), sampler=f).prefetch()),
}


@pytest.mark.parametrize("build", HOLDERS.values(), ids=HOLDERS)
def test_a_generator_is_closed_on_its_thread_while_another_looks_at_its_stack(build, gate):
    """As the message of a timeout does, or a profiler."""
    source = Tracked(9, make=gate.block)
    stream = build(source).start()
    gate.wait_until_reached()
    (thread,) = source.threads
    stack = list(traceback.walk_stack(sys._current_frames()[thread.ident]))
    del stream
    gate.open()
    support.assert_threads_end()
    assert source.finished == 1
    assert source.threads == {thread}
    del stack


def test_an_error_in_closing_a_generator_is_logged(caplog):
    def source():
        try:
            yield from itertools.count()
        finally:
            raise Boom("in finally")

    with iter(Pipeline(source).map(abs).prefetch()) as stream:
        next(stream)
    support.assert_threads_end()
    assert "in finally" in caplog.text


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


def test_a_new_pass_waits_for_a_cancelled_one_to_leave_the_source(gate):
    class Rewinding:
        def __iter__(self):
            self.position = 0
            while self.position < 3:
                gate.block()
                self.position += 1
                yield self.position

    dataset = Rewinding()
    first = py_prefetch(dataset).start()
    gate.wait_until_reached()
    del first
    second = py_prefetch(dataset, thread_name="second").start()
    (thread,) = [thread for thread in support.our_threads() if thread.name == "second"]
    support.wait_until(lambda: support.is_waiting_for_its_turn(thread))
    gate.open()
    assert list(second) == [1, 2, 3]


def test_a_pass_that_is_stuck_for_good_does_not_block_the_next(gate, monkeypatch):
    monkeypatch.setattr("prefetch._runtime.sharing.OVERLAP_SECONDS", 0.01)
    passes = iter([gate.block, lambda: [1]])
    pipeline = Pipeline(lambda: next(passes)() or []).prefetch()
    first = iter(pipeline).start()
    gate.wait_until_reached()
    del first
    assert list(pipeline) == [1]


def test_closing_an_outer_stream_cancels_an_inner_one_that_it_is_waiting_for():
    source = Tracked(10**12)
    stream = py_prefetch(iter(Pipeline(source).filter(lambda _: False).prefetch())).start()
    support.wait_until(lambda: source.made)
    stream.close()
    assert not support.our_threads() and source.finished == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_items_are_freed_without_the_cycle_collector(workers):
    items = weakref.WeakSet()

    def make(i, _=None):
        items.add(item := Item())
        return item if i % 2 else fail(Boom())

    with support.no_gc():
        list(Pipeline(range(9)).map(make, workers=workers, max_errors=9).map(id))
        list(
            DataLoader(
                range(9), 3, num_workers=workers, collate_fn=len, transform=make, max_errors=9
            )
        )
        support.assert_threads_end()
        assert len(items) == 0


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
    run = Run()
    scope = Scope(run, RunLayout(stage_of(Pipeline(source)), run, Place()).root)
    pairs = scope.open((0,))
    next(pairs)
    del pairs
    assert source.finished == 0
    scope.close()
    assert source.finished == 1
