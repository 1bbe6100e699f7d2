"""Finds the examples in a collator's result: by the lengths of its axes, and by their values."""

import collections
import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch._batch import leaves, tree
from prefetch._batch.collated import Fields, as_numpy, content, shape_of
from prefetch._interop import pytorch
from prefetch._types import Array, Path


class RowSplit(NamedTuple):
    """One way to read a field as one row for each example.

    Attributes:
        axis: None unless each row is one entry along an axis.
        is_doubtful: Whether fewer examples might well have given the same shapes.
    """

    path: Path
    axis: int | None
    rows: Sequence[Any]
    is_doubtful: bool = False

    def has_variety(self) -> bool:
        first = content(self.rows[0])
        return any(content(row) != first for row in self.rows)


class ExampleEnds:
    """The first and last value of each field of each example, which a collator often passes on.

    Attributes:
        count: Of the examples.
        bounds: For each field that is a sequence, where each example would end if they were joined.
    """

    def __init__(self, examples: list[Any]) -> None:
        each = [_leaves(example) for example in examples]
        paths = dict.fromkeys(path for found in each for path in found)
        values = [[found.get(path) for found in each] for path in paths]
        self.count = len(examples)
        self.bounds = {tuple(itertools.accumulate(map(_length, column))) for column in values}
        columns = [list(map(_ends, column)) for column in values]
        columns = [column for column in columns if set(column) != {(None, None)}]
        self._telling = [column for column in columns if len(set(column)) > 1]
        # Padding changes the last value, but not the first.
        self._firsts = [[first for first, _ in column] for column in columns]
        if self._telling:
            self._firsts = [firsts for firsts in self._firsts if len(set(firsts)) > 1]

    def are_in_order(self, rows: Sequence[Any]) -> bool:
        return _firsts(rows) in self._firsts

    def are_all_in(self, rows: Sequence[Any]) -> bool:
        return collections.Counter(_firsts(rows)) in map(collections.Counter, self._firsts)

    def count_in(self, rows: Sequence[Any]) -> int:
        """How many different examples these rows are. 0 if any row is none of them."""
        found = collections.Counter(map(_ends, rows))
        are_examples = any(found <= collections.Counter(column) for column in self._telling)
        return len(found) if are_examples else 0


def row_splits(fields: Fields, ends: ExampleEnds) -> Iterator[RowSplit]:
    count = ends.count
    parts = collections.defaultdict(list)
    for path, field in fields.items():
        array = as_numpy(field)
        length, *rest = shape_of(field)
        for axis, size in enumerate([length, *rest]):
            if size == count:
                yield RowSplit(path, axis, rows_along(array, axis))
        joined = array[0] if length == 1 and rest else array
        for *starts, end in ends.bounds:
            if end == len(joined) > count:
                yield RowSplit(path, None, np.split(joined, starts))
        if length > count and length % count == 0:  # Several views of each example.
            yield RowSplit(path, None, [array[row::count] for row in range(count)])
            yield RowSplit(path, None, np.split(array, count))
        if 1 < length < count and rest and length * rest[0] == count:
            yield RowSplit(path, None, [row for block in array for row in block], is_doubtful=True)
        if length < count and (path or array.dtype != object):
            parts[array.shape[1:], array.dtype].append((path, array))
    for alike in parts.values():
        if sum(len(array) for _, array in alike) == count:
            rows = [row for _, array in alike for row in array]
            are_equal = len({len(array) for _, array in alike}) == 1
            yield RowSplit(alike[0][0], None, rows, is_doubtful=are_equal)


def rows_along(array: Array, axis: int) -> list[Any]:
    return list(np.moveaxis(array, axis, 0))


def _leaves(example: Any) -> dict[Path, Any]:
    found: list[tuple[Path, Any]] = []
    with contextlib.suppress(ValueError):  # It contains itself.
        tree.flatten(example, leaves.is_leaf, found)
    return dict(found)


def _length(value: Any) -> int:
    shape = shape_of(value)
    return shape[0] if shape else 0


def _firsts(rows: Sequence[Any]) -> list[Hashable]:
    return [_end(row, 0) for row in rows]


def _ends(value: Any) -> tuple[Hashable, Hashable]:
    if isinstance(value, dict):  # An example that was passed on whole goes by its first field.
        value = next(iter(value.values()), None)
    return _end(value, 0), _end(value, -1)


def _end(value: Any, which: int) -> Hashable:
    """None if there is no such number or text, or it would have to be loaded."""
    for _ in range(tree.MAX_DEPTH):
        if isinstance(value, np.ndarray) or pytorch.is_tensor(value):
            array = as_numpy(value)
            value = array.flat[which] if array.size else None
        elif isinstance(value, dict | list | tuple) and value:
            value = (list(value.values()) if isinstance(value, dict) else value)[which]
        else:
            break
    if isinstance(value, leaves.TEXT):
        return value
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
            return np.float32(value).tobytes()  # A collator may narrow it.
    return None
