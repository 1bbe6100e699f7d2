"""Packs short sequences, whole, into rows of a fixed length."""

import dataclasses
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from prefetch import _checks
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Setting
from prefetch._stages.holding import Held, ReplayWindow, replaying
from prefetch._stages.tokens import Example, ExampleChecker, Lengths, TokenFill, make_rows
from prefetch._state.cursor import Pairs

Overflow = Literal["error", "split", "truncate"]

# Examples are packed a block at a time, and a block ends at whichever of these it reaches first.
# It wastes about half a row, so this many rows keep the loss near 0.2%.
_BLOCK_ROWS = 256
_BLOCK_EXAMPLES = 8192


class _Point(NamedTuple):
    """A token offset into an example. With `held=None`, the end of what has been read."""

    held: Held[Any] | None
    offset: int


@dataclasses.dataclass
class _Block:
    start: _Point
    end: _Point = dataclasses.field(default=_Point(None, 0))
    examples: list[Example] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)  # The room that each one takes.
    tokens: int = 0
    count: int = 0  # Empty examples included.


def check_lengths(length: Lengths, overflow: Overflow) -> Lengths:
    _checks.one_of("overflow", overflow, "error", "split", "truncate")
    if not isinstance(length, Mapping) or not length:
        return _checks.integer("length", length, 1)
    if overflow == "split":
        raise ValueError(
            "With a length for each key, the pieces of a split example would not belong together. "
            "Pass overflow='truncate', or split the examples with flat_map first."
        )
    return {k: _checks.integer(f"length[{k!r}]", length[k], 1) for k in sorted(length, key=repr)}


def pack(
    upstream: Stage[Any], limit: Lengths, overflow: Overflow, fill: TokenFill
) -> Stage[Example]:
    by_key = limit if isinstance(limit, Mapping) else {}
    length = max(limit.values()) if isinstance(limit, Mapping) else limit

    def rows(window: ReplayWindow[Any]) -> Pairs[Example]:
        given, offset = window.stage_state or (0, 0)
        check = ExampleChecker("pack", fill, limit)
        for segment in window.segments():
            for block in blocks(window.scope, segment, check, offset):
                places = _first_fit(block, by_key) if by_key else _best_fit(block.sizes, length)
                members = [[block.examples[i] for i in row] for row in places]
                packed = make_rows(members, limit, fill) if members else []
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
            if by_key:  # The fullest key's share of its row, scaled to the longest row.
                size = max(-(-len(x) * length // by_key[key]) for key, x in example.items())
            if size > length and overflow == "error":
                raise _too_long(example, index, dict.fromkeys(example, length) | dict(by_key))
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

    def cut(example: Example, start: int, stop: int) -> Example:
        return {key: array[start : by_key.get(key, stop)] for key, array in example.items()}

    def check_change(saved: str, *_: object) -> None:
        if saved != "error":  # With "error", no long example has come so far.
            raise ValueError(
                f"The state is from another pipeline: pack had overflow={saved!r}, and now has "
                f"{overflow!r}. Build the pipeline as it was, or start afresh."
            )

    name = f"pack({limit})"
    setting = Setting("overflow", lambda: overflow, repr, check_change)
    return replaying(upstream, name, rows, name, upstream.output.regrouped(), setting=setting)


def _too_long(example: Example, index: int, lengths: dict[Any, int]) -> ValueError:
    key = max(example, key=lambda key: len(example[key]) - lengths[key])
    return ValueError(
        f"Field {key!r} of example {index} has length {len(example[key])}, too long to pack into "
        f"rows of {lengths[key]}. Pass overflow='truncate' or, with one length for all keys, "
        "overflow='split'. Or pack to a greater length."
    )


def _first_fit(block: _Block, lengths: Mapping[Any, int]) -> list[list[int]]:
    """Puts each example, largest first, in the first row where every key fits."""
    sizes = np.array([[len(example[key]) for key in lengths] for example in block.examples])
    free = np.repeat([[length] for length in lengths.values()], len(sizes), axis=1)
    rows: dict[int, list[int]] = {}
    for i in sorted(range(len(sizes)), key=block.sizes.__getitem__, reverse=True):
        row = int((free[:, : len(rows) + 1] >= sizes[i, :, None]).all(axis=0).argmax())
        free[:, row] -= sizes[i]
        rows.setdefault(row, []).append(i)
    return sorted(map(sorted, rows.values()))


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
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
