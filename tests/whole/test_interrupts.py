"""Ctrl-C at each point where Python can raise it, and again during the clean-up."""

import inspect
import itertools
import sys
import threading

import pytest

from prefetch import Pipeline, py_prefetch
from prefetch._interpreter import is_ours
from tests import support
from tests.support import Boom, Tracked


class Presses:
    """Raises at the numbered points of our code: as a function starts, or a C call returns."""

    def __init__(self, points):
        self.made = 0
        self._points = points
        self._count = itertools.count()

    def during(self, action, *arguments):
        """The result of `action`, or KeyboardInterrupt itself."""
        with support.no_gc():
            sys.settrace(self._rearm)
            try:
                return action(*arguments)
            except KeyboardInterrupt:
                return KeyboardInterrupt
            finally:
                sys.settrace(None)
                sys.setprofile(None)

    def _rearm(self, *_):
        """Python removes a profiler that has raised."""
        if sys.getprofile() is None:
            sys.setprofile(self._press)
        return self._rearm

    def _press(self, frame, event, _):
        # A profiler also hears of a generator that is being finalised, where errors are swallowed.
        if frame.f_code.co_flags & inspect.CO_GENERATOR or not is_ours(frame):
            return
        if event in ("call", "c_return") and next(self._count) in self._points:
            self.made += 1
            raise KeyboardInterrupt


def at_each_point(gap):
    """With a second press `gap` points after the first, unless that is 0."""
    for point in itertools.count():
        presses = Presses({point, point + gap})
        yield presses
        if not presses.made:
            assert point > 5
            return


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except (StopIteration, Boom) as error:
        return type(error)


def on_another_thread(action, *arguments):
    outcomes = []
    thread = threading.Thread(
        target=lambda: outcomes.append(outcome(action, *arguments)), daemon=True
    )
    thread.start()
    thread.join(support.LIMIT)
    assert outcomes, "A lock was left held."
    return outcomes[0]


def read_to_its_end(source):
    """With its thread gone, each run takes the same steps."""
    stream = py_prefetch(source).start()
    support.assert_threads_end()
    return stream


each_gap = pytest.mark.parametrize("gap", range(4))


@each_gap
@pytest.mark.parametrize(("fail_at", "end"), [(None, StopIteration), (3, Boom)])
def test_a_read_loses_nothing_and_another_thread_can_make_it(fail_at, end, gap):
    for presses in at_each_point(gap):
        source = Tracked(3, fail_at)
        stream = read_to_its_end(source)
        got = []
        for action in (stream.peek, *[stream.__next__] * 4):
            result = presses.during(outcome, action)
            got.append(on_another_thread(action) if result is KeyboardInterrupt else result)
        assert got == [0, 0, 1, 2, end]
        assert source.opened == 1


@each_gap
def test_a_close_can_be_made_again_by_another_thread(gap):
    for presses in at_each_point(gap):
        stream = read_to_its_end(Tracked(3))
        presses.during(stream.close)
        on_another_thread(stream.close)
        assert on_another_thread(next, stream) is StopIteration


@each_gap
def test_an_iterator_that_was_being_read_is_free_for_another_stream(gap):
    for presses in at_each_point(gap):
        shared = itertools.count()
        first, second = iter(Pipeline(shared)), iter(Pipeline(shared))
        assert (next(first), next(second)) == (0, 1)
        presses.during(next, first)
        assert on_another_thread(next, second) in (2, 3)
