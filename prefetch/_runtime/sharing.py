"""Keeps two streams from being inside one iterator, or one dataset, at once."""

import contextlib
import threading
import time
import types
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from absl import logging

from prefetch._interpreter import is_shared
from prefetch._runtime import threads
from prefetch._runtime.reader import Reader, reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import Awaited, Waiting, in_turn

T = TypeVar("T")

_END: Any = object()
OVERLAP_SECONDS = 2.0  # One that is stuck for good must not block the next for good.


class _Visit(NamedTuple):
    subject: tuple[object, int]
    scope: Scope


class ByIdentity(Generic[T]):
    """A value for each of the user's objects, which need not be hashable.

    An entry lasts while someone holds its value.
    """

    def __init__(self) -> None:
        self._values: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()
        self._kept: dict[int, list[object]] = {}

    def get(self, thing: object) -> T | None:
        return self._values.get(id(thing))

    def set(self, thing: object, value: T) -> None:
        self._values[id(thing)] = value

    def setdefault(self, thing: object, value: T) -> T:
        with _guards.setdefault(threads.process, threading.Lock()):
            return self._values.setdefault(id(thing), value)

    def keep_with(self, thing: object, value: T) -> None:
        """Holds `value` for as long as `thing` is in use."""
        try:
            weakref.finalize(thing, id, value)
        except TypeError:  # Nothing says when it dies, so it is kept until only this holds it.
            self._kept = {key: box for key, box in self._kept.copy().items() if is_shared(box)}
            self._kept[id(thing)] = [thing, value]


# By process, since a lock may be held at the moment of a fork.
_guards: dict[object, threading.Lock] = {}
_turns: "dict[object, ByIdentity[threading.RLock]]" = {}
_visits: dict[threading.Event, _Visit] = {}  # Each event is set as its visit ends.


def borrow(scope: Scope, box: list[Iterator[T]]) -> Iterator[T]:
    """The items of the iterator in `box`, which was made elsewhere, and others may hold too."""
    owned = not is_shared(box)
    turn = _turns.setdefault(threads.process, ByIdentity()).setdefault(box[0], threading.RLock())
    reader = reader_of(box[0])
    if owned and reader is not None:
        scope.on_cancel(reader.cancel)
    read = partial(_next_in, box, scope)
    try:
        while True:
            # The thread of a dropped stream may still be inside the generator that a new one reads.
            item = in_turn(turn, read) if reader is None else _relay(scope, box[0], reader)
            if item is _END:
                break
            yield item
        scope.check()
    finally:
        # Letting go is not enough: free-threaded Python finalises on the thread that made it.
        if owned or not is_shared(box):
            if reader is not None:
                reader.abandon()
            elif isinstance(box[0], types.GeneratorType):
                box[0].close()


@contextlib.contextmanager
def one_pass(scope: Scope, subject: object) -> Iterator[None]:
    """Visits `subject`, once cancelled passes have left it."""
    with visiting(scope, subject):
        wait_for_cancelled_passes(scope, subject)
        yield


@contextlib.contextmanager
def visiting(scope: Scope, subject: object) -> Iterator[None]:
    """Says that this thread may be inside `subject`."""
    left = threading.Event()
    _visits[left] = _Visit(_identity(subject), scope)
    try:
        yield
    finally:
        del _visits[left]
        left.set()


def wait_for_cancelled_passes(scope: Scope, subject: object) -> None:
    """Gives them time to leave `subject`, since they may share a file with this one."""
    identity = _identity(subject)
    deadline = time.monotonic() + OVERLAP_SECONDS
    for left, visit in _visits.copy().items():
        while visit.subject == identity and visit.scope.cancelled and not left.is_set():
            scope.check()
            if time.monotonic() >= deadline:
                logging.warning(
                    "prefetch: %s goes ahead while a dropped pass is still stuck in the same "
                    "object. If the two share an open file, records may be wrong.",
                    scope.meter.name,
                )
                return
            with Waiting(Awaited.TURN):
                left.wait(0.05)


def wait_until_left(readers: set[Scope]) -> None:
    """Gives those that are cancelled time to take themselves out of `readers`."""
    deadline = time.monotonic() + OVERLAP_SECONDS
    while any(scope.cancelled for scope in readers.copy()) and time.monotonic() < deadline:
        time.sleep(0.001)


def _identity(subject: object) -> tuple[object, int]:
    if isinstance(subject, types.MethodType):
        subject = subject.__self__
    return threads.process, id(subject)


def _next_in(box: list[Iterator[T]], scope: Scope) -> T:
    scope.check()
    return next(box[0], _END)


def _relay(scope: Scope, stream: Iterator[T], reader: Reader[T]) -> Any:
    """A timeout that an inner stream survives must not end the outer one."""
    while True:
        try:
            return next(stream, _END)
        except TimeoutError as error:
            if error is reader.error:
                raise
            scope.stall(str(error))
            scope.check()
