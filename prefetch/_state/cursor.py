"""The position that travels with each item.

A cursor is a tuple: the epoch, then one entry for each stage that has something to remember, the
source's first. Entries are numbers, None, cursors and tuples of those. Marks may lie between them.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from prefetch._state.history import History, Mark

T = TypeVar("T")

Cursor = tuple[Any, ...]
Pair = tuple[T, Cursor]
Pairs = Iterator[tuple[T, Cursor]]

_MOST_COPIED = 16  # Entries. Beyond this, sharing is cheaper than copying.


class Snapshot(NamedTuple):
    """A source's own state after `items` items, as JSON text that only the source understands."""

    items: int
    text: str


class Frontier(NamedTuple):
    """The cursor of the last item that a stage had read. A replay must arrive at it again."""

    cursor: Cursor


class SavedFrontier(NamedTuple):
    """What a state keeps of a `Frontier`: a checksum of its position, and its marks."""

    digest: int | None
    marks: tuple[Mark, ...]


class Revision(NamedTuple):
    """Stands for a long tuple: `base`, after the first few `changes`. Many cursors share both."""

    base: tuple[Any, ...]
    changes: list[tuple[int, Any]]
    changed: int


class SharedTuple:
    """A list whose many snapshots share their entries, since a later stage may hold them all.

    Args:
        entries: Its first entries, or a snapshot.
    """

    def __init__(self, entries: Iterable[Any]) -> None:
        self.entries = list(expanded(entries))
        self._base = tuple(self.entries)
        self._changes: list[tuple[int, Any]] = []

    def with_entry(self, index: int, entry: object) -> tuple[Any, ...]:
        """Sets one entry, and returns a tuple or `Revision` of all."""
        self.entries[index] = entry
        if len(self._base) <= _MOST_COPIED:
            return tuple(self.entries)
        if len(self._changes) >= len(self._base):
            self._base = tuple(self.entries)
            self._changes = []
        self._changes.append((index, entry))
        return Revision(self._base, self._changes, len(self._changes))


def expanded(value: Any) -> Any:
    """`value`, or the tuple that it stands for."""
    if type(value) is not Revision:
        return value
    entries = list(value.base)
    for index, entry in value.changes[: value.changed]:
        entries[index] = entry
    return tuple(entries)


def start_of(epoch: int) -> Cursor:
    return (epoch,)


def is_start(cursor: Cursor) -> bool:
    return len(cursor) == 1


def epoch_of(cursor: Cursor) -> int:
    epoch: int = cursor[0]
    return epoch


def items_from_source(cursor: Cursor) -> int:
    """How many items the source has given in this epoch, which is the first entry."""
    count: int = 0 if is_start(cursor) else cursor[1]
    return count


def pop(cursor: Cursor, initial: Any) -> tuple[Cursor, Any]:
    """Splits a stage's own entry from its input's cursor. At the start, that is `initial`."""
    while isinstance(cursor[-1], Mark):
        cursor = cursor[:-1]
    if is_start(cursor):
        return cursor, initial
    return cursor[:-1], cursor[-1]


def pop_mark(cursor: Cursor, history: History) -> tuple[Cursor, Mark | None]:
    """Takes out the mark of `history`, if it is among the marks that end the cursor."""
    at = len(cursor) - 1
    while isinstance(mark := cursor[at], Mark):
        if mark.history.name == history.name:
            return cursor[:at] + cursor[at + 1 :], mark
        at -= 1
    return cursor, None


def marks_in(value: object, *, frontiers: bool) -> Iterator[Mark]:
    """The marks in a cursor, with or without those in its frontiers."""
    pending = [value]
    seen = set()  # An anchor and a frontier share most of what lies behind them.
    while pending:
        value = pending.pop()
        if isinstance(value, Mark):
            yield value
        elif isinstance(value, tuple) and id(value) not in seen:
            seen.add(id(value))
            if frontiers or not isinstance(value, Frontier | SavedFrontier):
                pending.extend(expanded(value))


def furthest_marks(value: object) -> dict[str, Mark]:
    """For each history, its furthest mark in a cursor."""
    marks = sorted(marks_in(value, frontiers=True), key=lambda mark: mark.step)
    return {mark.history.name: mark for mark in marks}


def digest(cursor: Cursor) -> int:
    """Equal for cursors of one position, whatever else they carry."""
    return zlib.crc32(json.dumps(_entries(cursor)).encode())


def _entries(value: object) -> object:
    if not isinstance(value, tuple):
        return value
    extras = Mark | Snapshot | Frontier | SavedFrontier
    return [_entries(entry) for entry in expanded(value) if not isinstance(entry, extras)]


@dataclasses.dataclass
class Position:
    """How far the caller has got in one stream. It outlives the stream, and holds nothing else.

    Attributes:
        named: Whether the program picked the stream's epoch, here or before a resume.
    """

    cursor: Cursor
    named: bool = False
    ended: bool = False

    @property
    def next_epoch(self) -> int:
        return epoch_of(self.cursor) + 1
