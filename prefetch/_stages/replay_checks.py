"""Stops a resume whose source gives other items than it did before."""

from collections.abc import Iterator
from typing import TypeVar

from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Cursor, Frontier, Position, digest, epoch_of, pop_mark
from prefetch._state.fingerprint import fingerprint
from prefetch._state.history import Mark

T = TypeVar("T")

ITEMS_FINGERPRINTED = 8


class FirstItems:
    """A fingerprint of the first items of one epoch, which a resume compares.

    Attributes:
        cursor: The source's cursor, without the fingerprint's mark.
        marks: What to put in the cursor of each item.
    """

    def __init__(self, scope: Scope, cursor: Cursor) -> None:
        self._scope = scope
        self._history = scope.history()
        self.cursor, self._saved = pop_mark(cursor, self._history)
        self.marks: tuple[Mark, ...] = ()
        self._epoch = epoch_of(cursor)
        reached = self._history.reached
        self._expected = reached if reached and reached.epoch == self._epoch else self._saved

    def go_on_from_saved(self) -> None:
        """Keeps the saved fingerprint, for a resume that does not read the first items again."""
        self.marks = () if self._saved is None else (self._saved,)

    def add(self, item: object) -> None:
        count, checksum = (self.marks[0].steps + 1, self.marks[0].check) if self.marks else (1, 0)
        checksum = fingerprint(item, checksum, self._scope.context.rules)
        self.marks = (Mark(self._history, self._epoch, count, checksum),)
        if self._expected and self._expected.steps == count and self._expected.check != checksum:
            first_items_differ(self._scope)


def first_items_differ(scope: Scope) -> None:
    scope.context.resume_differs(
        f"{scope.meter.name} gives other items than it did before the state was saved. Make it "
        "deterministic: seed its shuffle, or let that depend on the epoch with Pipeline.per_epoch"
    )


class InnerStream:
    """Checks the resume of a source whose factory returns a `Pipeline` or `Stream`.

    Such a source resumes by a count of items, and no state has its skips or weights. So the replay
    must arrive at the inner stream's saved position again.
    """

    def __init__(self, scope: Scope, cursor: Cursor, position: Position) -> None:
        self._scope = scope
        self._position = position
        self._history = scope.history("i")
        _, saved = pop_mark(cursor, self._history)
        marks = filter(None, (saved, self._history.reached))
        self._digests = {mark.steps: mark.check for mark in marks if mark.epoch == epoch_of(cursor)}

    def checked(self, items: Iterator[T]) -> Iterator[T]:
        for count, item in enumerate(items, 1):
            if count in self._digests and self._digests[count] != digest(self._position.cursor):
                self._scope.context.resume_differs(
                    f"the pipeline that {self._scope.meter.name} returns has made other skips, or "
                    "has other weights or sizes. Pass the pipeline itself, not a function"
                )
            yield item

    def marked(self, cursor: Cursor) -> Cursor:
        """`cursor` is that of the item which has just been read."""
        epoch, count, *_ = cursor
        return (*cursor, Mark(self._history, epoch, count, Frontier(self._position.cursor)))
