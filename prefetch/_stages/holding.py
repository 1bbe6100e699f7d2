"""What the stages that hold on to items have in common."""

import collections
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from prefetch._batch import reuse
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs

_ITEMS_WATCHED = 4


def open_to_hold(scope: Scope, cursor: Cursor) -> Pairs:
    """Opens the input of a stage that asks for the next item before it is done with the last."""
    pairs = scope.open(cursor)
    return itertools.chain(_watch(scope, pairs), pairs)


def _watch(scope: Scope, pairs: Pairs) -> Pairs:
    previous: Any = None
    before: dict[Any, bytes] = {}
    for pair in itertools.islice(pairs, _ITEMS_WATCHED):
        name = reuse.overwritten(previous, before, pair[0]) if before else None
        if name and scope.notes.setdefault("warned of reuse", name) is name:
            warnings.warn(
                f"{scope.meter.inputs[0].name} overwrote {name} while {scope.meter.name} could "
                "still be holding it, so earlier items will change. Pass copy=True to py_prefetch "
                "or Pipeline, or make a new array for each item.",
                RuntimeWarning,
                stacklevel=1,
            )
        yield pair
        previous, before = pair[0], reuse.samples(pair[0])


class Trail:
    """The input of a stage that holds items between outputs, and the way back to them.

    A state holds no data. It has the cursor before the oldest item held, the number of items
    read, and a small note from the stage. On resume, the items since the oldest come again.

    Attributes:
        epoch: The epoch in which the stage started.
        seen: How many items had been read when the state was saved.
        note: What the stage gave to `cursor` then, or None at the start.
        read: How many items have been read, which is the index of the next.
    """

    def __init__(self, scope: Scope, cursor: Cursor) -> None:
        saved: Any = cursor[1] if cursor[1:] else (cursor[0], cursor, 0, 0, None)
        self.epoch, anchor, self._oldest, self.seen, self.note = saved
        self.read: int = self._oldest
        self._cursors = collections.deque([anchor])
        self._pairs = open_to_hold(scope, anchor)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Each item with its index, from the oldest that was held."""
        for item, cursor in self._pairs:
            self._cursors.append(cursor)
            self.read += 1
            yield self.read - 1, item
        if self.read < self.seen:
            raise ValueError(
                f"The state is {self.seen} items into data that now ends after {self.read}. "
                "Resume on the data that the state was saved with."
            )

    def forget(self, oldest: int) -> None:
        """Says that no item before index `oldest` is held."""
        while self._oldest < oldest:
            self._cursors.popleft()
            self._oldest += 1

    def cursor(self, oldest: int, note: Any) -> Cursor:
        self.forget(oldest)
        return self._cursors[-1][0], (self.epoch, self._cursors[0], oldest, self.read, note)
