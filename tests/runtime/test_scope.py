import itertools
import threading
import weakref

import pytest

from prefetch import Pipeline, prefetch_to_device, py_prefetch
from prefetch._runtime import threads
from tests import support
from tests.runtime.support import Item, row
from tests.support import Tracked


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


@pytest.mark.parametrize("threaded", [False, True])
def test_a_source_may_close_its_own_stream(threaded):
    source = Tracked(9, make=lambda i: stream.close() if i == 0 else i)
    stream = py_prefetch(source) if threaded else iter(Pipeline(source))
    assert len(list(stream)) <= 1
    support.assert_threads_end()
    assert (source.made, source.finished) == (1, 1)


def test_closing_an_outer_stream_cancels_an_inner_one_that_it_is_waiting_for():
    source = Tracked(10**12)
    stream = py_prefetch(iter(Pipeline(source).filter(lambda _: False).prefetch())).start()
    support.wait_until(lambda: source.made)
    stream.close()
    assert not support.our_threads() and source.finished == 1
