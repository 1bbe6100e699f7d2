"""Checks the replay of a source that is itself a stream of ours, made by a factory.

Such a source resumes by a count of items, and its own skips and weights are in no state. But it has
a position, which a replay must arrive at again.
"""

from collections.abc import Iterator
from typing import TypeVar

from prefetch._runtime.epochs import Position
from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Cursor, Frontier, digest, epoch_of, items_from_source, pop_mark
from prefetch._state.history import Mark

T = TypeVar("T")

_TOPIC = "i"


class InnerStream:
    """One for each pass."""

    def __init__(self, scope: Scope, cursor: Cursor, position: Position) -> None:
        self._scope = scope
        self._position = position
        self._history = scope.history(_TOPIC)
        _, saved = pop_mark(cursor, self._history)
        marks = filter(None, (saved, self._history.reached))
        self._digests = {mark.steps: mark.check for mark in marks if mark.epoch == epoch_of(cursor)}

    def checked(self, items: Iterator[T]) -> Iterator[T]:
        for count, item in enumerate(items, 1):
            if count in self._digests and self._digests[count] != digest(self._position.cursor):
                self._scope.run.warn_once(
                    "replay",
                    f"The replay of {self._scope.meter.name} differs: the pipeline that it returns "
                    "has made other skips, or has other weights or sizes, so items may be lost or "
                    "repeated. Pass the pipeline itself, not a function that returns it.",
                )
            yield item

    def marked(self, cursor: Cursor) -> Cursor:
        """`cursor` is that of the item which has just been read."""
        reached = Frontier(self._position.cursor)
        return (*cursor, Mark(self._history, epoch_of(cursor), items_from_source(cursor), reached))
