"""Hands the items that a stream read ahead to the next stream over the same iterator.

A stream that stops early has read items that the caller never got. If its stages only buffer and
place items, the next stream gets those first. Other stages consume them, so the next stream raises.
"""

import collections
import io
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Ending, StreamContext
from prefetch._state.cursor import items_from_source, marks_in
from prefetch._state.history import History

_WAYS_TO_REWIND = ("seek", "reset", "restore", "set_state", "load_state_dict")
_KEEP_THE_STREAM = "Keep the stream and go on reading from it, as with itertools.islice(stream, n)"


class Raised(NamedTuple):
    """An error that the iterator raised, kept in order among the items."""

    error: Exception


class TakenOver(RuntimeError):
    """Raised by a stream whose iterator and buffered items a newer stream has taken."""


class Loan:
    """The items that one stream has taken from one iterator.

    Attributes:
        read: The number of items taken.
        kept: The undelivered items, by number. None if later stages may change them.
        history: Names the mark by which a cursor says how many have been delivered.
        ending: Set once the stream has stopped.
        has_iterator: Whether the stream has yet to let go of the iterator.
    """

    def __init__(self, context: StreamContext, keeps: bool, history: History) -> None:
        self.read = 0
        self.kept: dict[int, Any] | None = {} if keeps else None
        self.history = history
        self.ending: Ending | None = None
        self.has_iterator = True
        self.context = context
        self.began = clock()
        self._forgotten = 0
        context.on_end(self._settle)

    def add(self, item: Any) -> None:
        self.read += 1
        if self.kept is not None:
            self.kept[self.read] = item

    def forget_delivered(self, but_last: bool = True) -> None:
        """Keeps the last delivered item by default, since Ctrl-C may put it back. Thread-safe."""
        if self.kept is not None:
            # A resume starts with items delivered that it has yet to read past.
            last = max(0, min(self.delivered() - but_last, self.read))
            first, self._forgotten = self._forgotten, last
            for count in range(first, self._forgotten):
                self.kept.pop(count + 1, None)

    def undelivered(self, ending: Ending) -> tuple[list[Any], int]:
        """For a stream that has stopped: the items that it can hand on, and how many it cannot."""
        read, self.read = self.read, 0
        delivered = self.delivered()
        if self.kept is None:
            lost = 0 if ending.is_drained else read - delivered - ending.has_failed
            return [], max(0, lost)
        items = [item for count, item in sorted(self.kept.copy().items()) if count > delivered]
        self.kept.clear()
        return items, 0

    def delivered(self) -> int:
        cursor = self.context.position.cursor
        if self.kept is not None:
            return items_from_source(cursor)
        marks = marks_in(cursor, frontiers=False)
        return max((mark.steps for mark in marks if mark.history is self.history), default=0)

    def _settle(self, ending: Ending) -> None:
        self.forget_delivered(but_last=False)
        if ending.has_failed and self.kept and type(self.kept.get(self._forgotten + 1)) is Raised:
            self.kept.pop(self._forgotten + 1, None)  # The caller has had this error.
        self.ending = ending


class Leftovers:
    """The undelivered items of one iterator that the program holds. The iterator is not kept.

    Attributes:
        turn: Held by whoever reads the iterator, or uses the rest of this object.
        items: What stopped streams have handed on, to be read before the iterator.
        loans: One for each stream that may still hold items of the iterator.
    """

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.items: collections.deque[Any] = collections.deque()
        self.loans: list[Loan] = []
        self._lost = 0

    def take_over(self, context: StreamContext) -> None:
        """Stops the streams that the program was reading when it made this one, and has left open.

        Streams that were made up front, or on different threads, share the iterator instead.
        """
        for loan in self.loans:
            if loan.began > context.made_at or loan.context.made_on != context.made_on:
                continue
            loans = _still_open(loan)
            if all(each.kept is not None for each in loans):
                for reader in filter(None, (each.context.reader() for each in loans)):
                    reader.give_way()
            elif any(each.read > each.delivered() for each in loans):
                raise RuntimeError(
                    "An earlier stream over this iterator is still open, and holds items that it "
                    f"has read ahead, so a new stream would skip them. {_KEEP_THE_STREAM}."
                )

    def collect(self) -> bool:
        """Takes back what stopped streams had read. False if one has yet to finish stopping."""
        for loan in reversed(self.loans.copy()):
            if loan.ending is None:
                if loan.read and _may_be_stopping(loan.context):
                    return False
                continue
            items, lost = loan.undelivered(loan.ending)
            self.items.extendleft(reversed(items))
            self._lost += lost
            # As in `double_buffer(py_prefetch(generator))`, another stream may have read that one.
            outer = loan.context.leftovers
            if not self._collect_from(outer, loan.kept is None or loan.ending.has_placed):
                return False
            if not outer.loans:
                self.loans.remove(loan)
        return True

    def check(self, iterator: Iterator[Any]) -> None:
        """Raises unless `items` and then the iterator give all that was not delivered."""
        if not self._lost and not self.items:
            return
        rewind = next((name for name in _WAYS_TO_REWIND if hasattr(iterator, name)), None)
        if isinstance(iterator, io.IOBase):
            file = getattr(iterator, "buffer", iterator)
            if not file.seekable():
                rewind = None
            elif not file.tell():
                self.items.clear()
                self._lost = 0
                return
        what = f"An earlier stream over this {type(iterator).__name__} had read"
        if self._lost:
            raise RuntimeError(
                f"{what} {self._lost} items that it never delivered, and its stages have dropped "
                f"them, so a new stream would skip them. {_KEEP_THE_STREAM}."
            )
        if rewind:
            raise RuntimeError(
                f"{what} {len(self.items)} items ahead. They come next only if {rewind}() has not "
                f"been called since, which cannot be known. {_KEEP_THE_STREAM}, or make a new "
                "iterator."
            )

    def _collect_from(self, outer: "Leftovers", are_changed: bool) -> bool:
        if not outer.turn.acquire(blocking=False):  # Its holder may be waiting for our turn.
            return False
        try:
            if not outer.collect():
                return False
            self._lost += outer._lost
            if are_changed:
                self._lost += len(outer.items)
            else:
                self.items.extendleft(reversed(outer.items))
            outer.items.clear()
            outer._lost = 0
            return True
        finally:
            outer.turn.release()


def _still_open(loan: Loan) -> list[Loan]:
    """The open loans of the streams that wrap `loan`'s stream, followed by `loan`."""
    if loan.ending is not None or _may_be_stopping(loan.context):
        return []
    outer_loans = loan.context.leftovers.loans.copy()
    return [each for outer in outer_loans for each in _still_open(outer)] + [loan]


def _may_be_stopping(context: StreamContext) -> bool:
    """Whether the stream is stopping, or is held by one that is and may be about to drop it."""
    readers = [loan.context for loan in context.leftovers.loans.copy() if loan.has_iterator]
    return any(map(_may_be_stopping, readers)) or context.is_stopping


def goes_on(iterator: object) -> bool:
    """Whether a new loop continues where the last stopped, because `__iter__` only returns self."""
    method = getattr(type(iterator), "__iter__", _only_returns_self)
    if not isinstance(method, types.FunctionType):
        return True
    # torch rewinds the one iterator of a loader with persistent workers.
    is_rewound = getattr(iterator, "__dict__", {}).get("_persistent_workers")
    return method.__code__.co_code == _only_returns_self.__code__.co_code and not is_rewound


def _only_returns_self(self: object) -> object:
    return self
