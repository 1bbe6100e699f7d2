"""Packs short sequences, whole, into rows of one length."""

import dataclasses
from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Setting, resumable
from prefetch._stages.holding import Held, ReplayWindow
from prefetch._stages.tokens import Example, ExampleChecker, TokenFill, cut, make_rows
from prefetch._state.cursor import Cursor, Pairs

Overflow = Literal["error", "split", "truncate"]

# Examples are packed a block at a time, and a block ends at whichever of these it reaches first.
# It wastes about half a row, so this many rows keep the loss near 0.2%.
_BLOCK_ROWS = 256
_BLOCK_EXAMPLES = 8192


class _Point(NamedTuple):
    """A place in the input: some tokens into an example, or with None, after all that was read."""

    held: Held[Any] | None
    offset: int


@dataclasses.dataclass
class _Block:
    start: _Point
    end: _Point = dataclasses.field(default=_Point(None, 0))
    examples: list[Example] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)  # Of each one's longest field.
    tokens: int = 0
    count: int = 0  # Empty examples included.


def pack(upstream: Stage[Any], length: int, overflow: Overflow, fill: TokenFill) -> Stage[Example]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Example]:
        return rows(scope, ReplayWindow(scope, cursor))

    def rows(scope: Scope, window: ReplayWindow[Any]) -> Pairs[Example]:
        given, offset = window.stage_state or (0, 0)
        check = ExampleChecker("pack", fill)
        for segment in window.segments():
            for block in blocks(scope, segment, check, offset):
                members = [[block.examples[i] for i in row] for row in _assign(block.sizes, length)]
                packed = make_rows(members, length, fill) if members else []
                for count, row in enumerate(packed[given:], given + 1):
                    if count < len(packed):
                        yield row, window.cursor(block.start.held, (count, block.start.offset))
                    else:
                        yield row, window.cursor(block.end.held, (0, block.end.offset))
                given = 0
            offset = 0

    def blocks(
        scope: Scope, segment: Iterator[Held[Any]], check: ExampleChecker, offset: int
    ) -> Iterator[_Block]:
        block = None
        for held in segment:
            index, _, given = held
            example, size = check(given, index)
            if size > length and overflow == "error":
                raise _too_long(example, index, length)
            if not size:
                scope.meter.skips += 1
            kept = min(size, length) if overflow == "truncate" else size
            for start in range(offset, kept or 1, length):
                block = block or _Block(_Point(held, start))
                stop = min(start + length, kept)
                block.count += 1
                if size:
                    block.examples.append(example if size <= length else cut(example, start, stop))
                    block.sizes.append(stop - start)
                    block.tokens += stop - start
                if block.tokens >= _BLOCK_ROWS * length or block.count == _BLOCK_EXAMPLES:
                    if stop < kept:
                        block.end = _Point(held, stop)
                    yield block
                    block = None
            offset = 0
        if block:
            yield block

    def change_from(saved: str) -> str:
        if saved not in (overflow, "error"):  # Then no long example has come so far.
            raise ValueError(
                f"The state is from another recipe: pack had overflow={saved!r}, and now has "
                f"{overflow!r}. Build the pipeline as it was, or start afresh."
            )
        return ""

    name = f"pack({length})"
    return upstream.then(
        name,
        run,
        order=resumable(name, replays=True, setting=Setting(lambda: overflow, change_from)),
        output=upstream.output.regrouped(),
    )


def _too_long(example: Example, index: int, length: int) -> ValueError:
    key = max(example, key=lambda key: len(example[key]))
    return ValueError(
        f"Field {key!r} of example {index} has length {len(example[key])}, too long to pack into "
        f"rows of {length}. Pass overflow='split' or 'truncate', or pack to a greater length."
    )


def _assign(sizes: list[int], length: int) -> list[list[int]]:
    """Best fit, longest first. Rows and their members are then put back in order of arrival."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free slots, row), sorted.
    for i in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        at = bisect_left(rooms, (sizes[i],))
        if at == len(rooms):
            rooms.append((length, len(rows)))
            rows.append([])
        free, row = rooms.pop(at)
        rows[row].append(i)
        insort(rooms, (free - sizes[i], row))
    return sorted(map(sorted, rows))
