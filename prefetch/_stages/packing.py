"""`pack` and `chunk`: token sequences as rows of one length, with segment ids and positions."""

import dataclasses
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator, KeysView, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from prefetch import _checks
from prefetch._batch import leaves, marks
from prefetch._batch.padding import filled
from prefetch._batch.ragged import common_dtype
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Setting
from prefetch._stages.holding import Held, ReplayWindow, replaying
from prefetch._state.cursor import Pairs
from prefetch._types import Array

Overflow = Literal["error", "split", "truncate"]

# Examples are packed a block at a time, and a block ends at whichever of these it reaches first.
# It wastes about half a row, so this many rows keep the loss near 0.2%.
_BLOCK_ROWS = 256
_BLOCK_EXAMPLES = 8192

Example = dict[Any, Array]
Lengths = int | Mapping[Any, int]
TokenFill = complex | Mapping[Any, complex]


def check_token_fill(fill: object) -> None:
    values = fill.values() if isinstance(fill, Mapping) else [fill]
    if not all(isinstance(value, leaves.NUMBERS) for value in values):
        raise TypeError(f"fill must be a number, or map keys to numbers, not {fill!r}.")


class _ExampleChecker:
    """Turns each example into 1-D arrays, with any scalar repeated for each token."""

    def __init__(self, stage: str, fill: TokenFill, length: Lengths = 0) -> None:
        self._stage = stage
        self._fill = fill
        self._length = length
        self._keys: KeysView[Hashable] | None = None

    def __call__(self, given: Any, index: int) -> tuple[Example, int]:
        """The example, and the length of its longest field."""
        if (type(given) is not dict and not isinstance(given, Mapping)) or not given:
            raise TypeError(
                f"{self._stage} needs mappings of 1-D arrays, but example {index} is "
                f"{given!r:.60}. Wrap each in a dict, as in {{'tokens': tokens}}."
            )
        if given.keys() != self._keys:
            self._take_keys(given, index)
        example = {}
        scalars = []
        size = 0
        for key, value in given.items():
            if type(value) is not np.ndarray or value.ndim != 1 or value.dtype.kind not in "iuf":
                value = self._array(key, value, index)
            example[key] = value
            if not value.ndim:
                scalars.append(key)
            elif len(value) > size:
                size = len(value)
        if len(scalars) == len(example):
            raise ValueError(
                f"Example {index} has only scalars, so {self._stage} has no tokens to repeat them "
                "for. Give it a 1-D field."
            )
        for key in scalars:
            # With a length for each key, a scalar is repeated as often as its own row allows.
            most = self._length[key] if isinstance(self._length, Mapping) else size
            example[key] = np.broadcast_to(example[key], min(size, most))
        return example, size

    def _take_keys(self, given: Mapping[Any, Any], index: int) -> None:
        if self._keys is not None:
            raise ValueError(
                f"Example {index} has the fields {list(given)}, but those before it have "
                f"{list(self._keys)}. Give every example the same fields."
            )
        for key in given:
            for added in (f"{key}_segment_ids", f"{key}_positions"):
                if added in given:
                    raise ValueError(
                        f"{self._stage} adds {added!r}, which the examples have. Rename it."
                    )
        for key in self._fill if isinstance(self._fill, Mapping) else ():
            if key not in given:
                raise ValueError(
                    f"fill names {key!r}, but the examples have the fields {list(given)}."
                )
        if isinstance(self._length, Mapping) and self._length.keys() != given.keys():
            raise ValueError(
                f"pack has lengths for {list(self._length)}, but the examples have the fields "
                f"{list(given)}. Give each field a length."
            )
        self._keys = dict.fromkeys(given).keys()

    def _array(self, key: Hashable, value: object, index: int) -> Array:
        array = leaves.as_array(value, (key,))
        if array is None or array.ndim > 1:
            found = type(value).__name__ if array is None else f"of shape {array.shape}"
            raise ValueError(
                f"Field {key!r} of example {index} is {found}, but {self._stage} needs numbers or "
                "1-D arrays of them. Remove the field, or flatten it."
            )
        if isinstance(value, list) and not value:  # `[]` is float to NumPy.
            return np.zeros(0, np.int64)
        return np.asarray(array)


def _make_rows(
    members: Sequence[Sequence[Example]], length: Lengths, fill: TokenFill
) -> list[Example]:
    """A row for each list of examples. All are made at once, since one alone is mostly overhead."""
    examples = [example for row in members for example in row]
    counts = np.array([len(row) for row in members])
    firsts = np.cumsum(counts) - counts
    segments = (np.arange(len(examples)) - np.repeat(firsts, counts) + 1).astype(np.int32)
    fields = {}
    for key in examples[0]:
        name = f"Field {key!r}"
        arrays = [example[key] for example in examples]
        sizes = np.array([len(array) for array in arrays])
        slots = length[key] if isinstance(length, Mapping) else length
        used = np.arange(slots) < np.add.reduceat(sizes, firsts)[:, None]
        starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        tokens = np.concatenate(arrays, dtype=common_dtype(name, arrays), casting="unsafe")
        padding = fill.get(key, 0) if isinstance(fill, Mapping) else fill
        for field, values, rest in (
            (key, tokens, padding),
            (f"{key}_segment_ids", np.repeat(segments, sizes), 0),
            (f"{key}_positions", (np.arange(len(starts)) - starts).astype(np.int32), 0),
        ):
            fields[field] = filled(name, used.shape, values.dtype, rest)
            fields[field][used] = values
    # Copies, since one row held in a shuffle buffer would otherwise keep all the others alive.
    made = [{name: rows[i].copy() for name, rows in fields.items()} for i in range(len(members))]
    for key in examples[0]:
        for row in made:
            marks.put(row[f"{key}_segment_ids"], marks.ZERO_ON_PADDING)
    return made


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
        check = _ExampleChecker("pack", fill, limit)
        for segment in window.segments():
            for block in blocks(window.scope, segment, check, offset):
                places = _first_fit(block, by_key) if by_key else _best_fit(block.sizes, length)
                members = [[block.examples[i] for i in row] for row in places]
                packed = _make_rows(members, limit, fill) if members else []
                for count, row in enumerate(packed[given:], given + 1):
                    if count < len(packed):
                        yield row, window.cursor(block.start.held, (count, block.start.offset))
                    else:
                        yield row, window.cursor(block.end.held, (0, block.end.offset))
                given = 0
            offset = 0

    def blocks(
        scope: Scope, segment: Iterator[Held[Any]], check: _ExampleChecker, offset: int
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


def chunk(upstream: Stage[Any], length: int, fill: TokenFill, drop_last: bool) -> Stage[Example]:
    def rows(window: ReplayWindow[Any]) -> Pairs[Example]:
        """After a row, at most the rest of one example is held, so the state is its offset."""
        check = _ExampleChecker("chunk", fill)
        start = window.stage_state or 0
        counting = np.arange(length + 1, dtype=np.int32)
        pieces: list[Example] = []  # Of the examples in the next row,
        room = length  # and how many tokens it still lacks.
        for segment in window.segments():
            for held in segment:
                index, _, given = held
                example, size = check(given, index)
                if len(example) > 1 and min(map(len, example.values())) < size:
                    lengths = {key: len(array) for key, array in example.items()}
                    raise ValueError(
                        f"The fields of example {index} have the lengths {lengths}, so they would "
                        "not stay lined up across a cut. Give them one length, or use pack."
                    )
                if not size:
                    window.scope.meter.skips += 1
                while start < size:
                    stop = min(size, start + room)
                    pieces.append(example if stop - start == size else _cut(example, start, stop))
                    room -= stop - start
                    start = stop
                    if not room:
                        after = window.cursor(held if start < size else None, start)
                        yield _full_row(pieces, counting), after
                        pieces, room = [], length
                start = 0
            if pieces and not drop_last:
                yield _make_rows([pieces], length, fill)[0], window.cursor(None, 0)
                pieces, room = [], length

    description = f"chunk({length}, drop_last={drop_last})"
    return replaying(upstream, f"chunk({length})", rows, description, upstream.output.regrouped())


def _cut(example: Example, start: int, stop: int) -> Example:
    return {key: array[start:stop] for key, array in example.items()}


def _full_row(pieces: list[Example], counting: Array) -> Example:
    """`_make_rows` for one full row, at a fraction of its cost. `counting` is 0, 1, 2 and so on."""
    row: Example = {}
    for key in pieces[0]:
        arrays = [piece[key] for piece in pieces]
        sizes = list(map(len, arrays))
        row[key] = np.concatenate(arrays)
        if row[key].dtype.kind == "f":  # NumPy promotes int64 with uint64 to float.
            common_dtype(f"Field {key!r}", arrays)
        segment_ids = counting[1 : len(sizes) + 1].repeat(sizes)
        row[f"{key}_segment_ids"] = marks.put(segment_ids, marks.ZERO_ON_PADDING)
        positions = counting.data  # A memoryview is far quicker to slice and join.
        joined = bytearray().join([positions[:size] for size in sizes])
        row[f"{key}_positions"] = np.frombuffer(joined, np.int32)
    return row
