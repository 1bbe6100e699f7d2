"""Reads an iterator that was made elsewhere, and that others may hold too."""

import contextlib
import threading
import time
import types
import weakref
from collections.abc import Iterator
from typing import Any

from prefetch._interpreter import is_shared
from prefetch._runtime import threads
from prefetch._runtime.reader import Reader
from prefetch._runtime.scope import Scope

_END = object()
_OVERLAP_SECONDS = 2.0  # One that is stuck for good must not block the next for good.

# Keyed by process too, since a lock may be held at the moment of a fork.
_turns: weakref.WeakValueDictionary[tuple[object, int], Any] = weakref.WeakValueDictionary()
_passes: dict[Scope, tuple[object, threading.Event]] = {}
_guards: dict[object, threading.Lock] = {}


def borrow(scope: Scope, box: list[Iterator[Any]]) -> Iterator[Any]:
    """The items of the iterator in `box`."""
    step = _relay if isinstance(box[0], Reader) else _in_turn
    turn, owned = _turn_for(box[0]), not is_shared(box)
    if owned and isinstance(box[0], Reader):
        scope.on_cancel(box[0]._cancel)
    try:
        while (item := step(scope, box[0], turn)) is not _END:
            yield item
        scope.check()
    finally:
        # Letting go is not enough: free-threaded Python finalises on the thread that made it.
        if owned or not is_shared(box):
            if isinstance(box[0], Reader):
                box[0].__del__()
            elif isinstance(box[0], types.GeneratorType):
                box[0].close()


@contextlib.contextmanager
def one_pass(scope: Scope, source: object) -> Iterator[None]:
    """Gives cancelled passes over `source` time to leave it, since they may share a file."""
    key, deadline = (threads.process, id(source)), time.monotonic() + _OVERLAP_SECONDS
    _passes[scope] = key, (left := threading.Event())
    try:
        for other, (theirs, gone) in _passes.copy().items():
            scope.check()
            while theirs == key and other.cancelled and time.monotonic() < deadline:
                if gone.wait(0.05):
                    break
                scope.check()
        yield
    finally:
        del _passes[scope]
        left.set()


def _turn_for(iterator: Iterator[Any]) -> Any:
    with _guards.setdefault(threads.process, threading.Lock()):
        return _turns.setdefault((threads.process, id(iterator)), threading.Lock())


def _in_turn(scope: Scope, iterator: Any, turn: Any) -> Any:
    """The thread of a dropped stream may still be inside the generator that a new one reads."""
    with turn:
        scope.check()
        return next(iterator, _END)


def _relay(scope: Scope, stream: Any, _: Any) -> Any:
    """A timeout that an inner stream survives must not end the outer one."""
    while True:
        try:
            return next(stream, _END)
        except TimeoutError as error:
            if error is stream._error:
                raise
            scope.stall(str(error))
            scope.check()
