"""Takes items a fixed number at a time, where that number may change on resume."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from prefetch._memory.memory import Memory
from prefetch._runtime.scope import Scope
from prefetch._runtime.traits import ENDLESS
from prefetch._stages.holding import watched
from prefetch._state.cursor import Cursor, Pairs
from prefetch._state.history import PassLog

T = TypeVar("T")


class Group(NamedTuple, Generic[T]):
    """`size` items, or fewer at the end of the input."""

    items: list[T]
    size: int


def open_groups(
    scope: Scope, cursor: Cursor, drop_last: bool, memory: Memory | None = None
) -> Pairs[Group[T]]:
    """The stage's input, in groups as large as its setting."""
    cursor, log = scope.log(cursor)
    pairs = watched(scope, scope.open(cursor, memory=memory))
    return (
        (Group([item for item, _ in group.items], group.size), log.marked(group.items[-1][1], read))
        for group, read in groups(pairs, log, log.first, drop_last)
    )


def groups(
    items: Iterator[T], log: PassLog, read: int, drop_last: bool
) -> Iterator[tuple[Group[T], int]]:
    """Each group, and how many items have been read. One that was short once is short again."""
    earlier_ends = sorted(last + 1 for last in log.recalled)
    while True:
        size, _ = log.setting_at(read)
        wanted = size
        next_end = bisect_left(earlier_ends, read + 1)
        if next_end < len(earlier_ends):
            wanted = min(size, earlier_ends[next_end] - read)
        group = list(itertools.islice(items, wanted))
        read += len(group)
        if len(group) == wanted:
            yield Group(group, size), read
            continue
        if group and not drop_last:
            log.note(read - 1)
            yield Group(group, size), read
        return


def group_count(items: float, size: int, drop_last: bool) -> float:
    if items == ENDLESS:
        return ENDLESS
    return items // size if drop_last else -(-items // size)
