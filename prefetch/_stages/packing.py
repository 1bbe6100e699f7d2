"""Packs short sequences, whole, into rows of one length."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prefetch._batch import leaves
from prefetch._batch.ragged import common_dtype
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs, Stage
from prefetch._stages.holding import Trail

Array = np.ndarray[Any, Any]
Example = dict[Any, Array]

# Examples are packed a block at a time, and a block ends at whichever of these it reaches first.
# It wastes about half a row, so this many rows keep the loss near 0.2%.
_BLOCK_ROWS = 256
_BLOCK_EXAMPLES = 8192


def pack(upstream: Stage, length: int) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        return rows(scope, Trail(scope, cursor))

    def rows(scope: Scope, trail: Trail) -> Pairs:
        given, first = trail.note or 0, trail.read
        for examples, sizes in _blocks(scope, trail, length):
            packed = _rows(examples, _assign(sizes, length), length) if examples else []
            for count, row in enumerate(packed[given:], given + 1):
                last = count == len(packed)
                yield row, trail.cursor(trail.read, 0) if last else trail.cursor(first, count)
            given, first = 0, trail.read
            trail.forget(first)

    return upstream.then(f"pack({length})", run, length=None, order=f"pack({length})")


def _blocks(scope: Scope, trail: Trail, length: int) -> Iterator[tuple[list[Example], list[int]]]:
    """Checked examples, and the room that each needs: the length of its longest field."""
    examples: list[Example] = []
    sizes: list[int] = []
    tokens, first, keys = 0, trail.read, None
    for index, given in trail:
        example = _checked(given, index, keys)
        keys = example.keys()
        size = max(map(len, example.values()))
        if size > length:
            key = max(example, key=lambda key: len(example[key]))
            raise ValueError(
                f"Field {key!r} of example {index} has length {size}, too long to pack into rows "
                f"of {length}. Cut or filter the examples first, or pack to a greater length."
            )
        if size:
            examples.append(example)
            sizes.append(size)
            tokens += size
        else:
            scope.meter.skips += 1
        if tokens >= _BLOCK_ROWS * length or index + 1 - first == _BLOCK_EXAMPLES:
            yield examples, sizes
            examples, sizes, tokens, first = [], [], 0, index + 1
    yield examples, sizes


def _checked(given: Any, index: int, keys: Any) -> Example:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(
            f"pack needs mappings of 1-D arrays, but example {index} is {given!r:.60}. "
            "Wrap each in a dict, as in {'tokens': tokens}."
        )
    if given.keys() != keys:
        if keys is not None:
            raise ValueError(
                f"Example {index} has the fields {list(given)}, but those before it have "
                f"{list(keys)}. Give every example the same fields."
            )
        for added in (f"{key}_{what}" for key in given for what in ("segment_ids", "positions")):
            if added in given:
                raise ValueError(f"pack adds {added!r}, which the examples have. Rename it.")
    example = {}
    for key, value in given.items():
        array = leaves.as_array(value, (key,))
        if array is None or array.ndim != 1:
            found = type(value).__name__ if array is None else f"of shape {array.shape}"
            raise ValueError(
                f"Field {key!r} of example {index} is {found}, but pack needs 1-D arrays of "
                "numbers. Remove the field, or repeat it for each token."
            )
        no_dtype = isinstance(value, list) and not value
        example[key] = np.asarray(array, np.int64 if no_dtype else None)
    return example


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


def _rows(examples: list[Example], members: list[list[int]], length: int) -> list[Example]:
    counts = np.array([len(row) for row in members])
    firsts = np.cumsum(counts) - counts
    segments = (np.arange(len(examples)) - np.repeat(firsts, counts) + 1).astype(np.int32)
    fields = {}
    for key in examples[0]:
        arrays = [examples[i][key] for row in members for i in row]
        sizes = np.array([len(array) for array in arrays])
        used = np.arange(length) < np.add.reduceat(sizes, firsts)[:, None]
        dtype = common_dtype(f"Field {key!r}", arrays)
        starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        for name, values in (
            (key, np.concatenate(arrays, dtype=dtype, casting="unsafe")),
            (f"{key}_segment_ids", np.repeat(segments, sizes)),
            (f"{key}_positions", (np.arange(len(starts)) - starts).astype(np.int32)),
        ):
            fields[name] = np.zeros(used.shape, values.dtype)
            fields[name][used] = values
    # Copies, since one row held in a shuffle buffer would otherwise keep its whole block alive.
    return [{name: rows[i].copy() for name, rows in fields.items()} for i in range(len(members))]
