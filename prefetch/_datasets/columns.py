"""The columns of an `ArrayDataset`: in memory, or in a store that is read on demand."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch._batch import foreign, leaves, tree
from prefetch._batch.collate import Collate, collate_into
from prefetch._batch.copies import copy_arrays
from prefetch._datasets import joined_arrays, stores
from prefetch._datasets.stores import Stored, check_range
from prefetch._interop import lazy_jax
from prefetch._memory.memory import LARGE, Memory
from prefetch._types import AnyArray, Array, Batch, DType, Path, Shape

_SCALARS = (*leaves.NUMBERS, *leaves.TEXT)
_LARGE_ROW = 2**14  # Bytes from which a loop over rows costs less than a second copy.


class Joined:
    """Non-empty columns of one `row_type`, end to end."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self._is_numeric = _is_numeric(parts[0])
        self._as_one = None
        if joined_arrays.can_join(parts, _LARGE_ROW):
            self._as_one = joined_arrays.JoinedArrays(parts)

    def read(self, path: Path, which: Array, indices: Array, memory: Memory) -> Batch:
        """`read_rows`, given which part each index lies in."""
        as_one = self._as_one
        if not self._is_numeric:
            rows = self._rows(which, indices) if as_one is None else as_one.take(which, indices)
            return _collated(rows, path, memory)
        if as_one is not None and as_one.row_bytes * len(indices) < LARGE:
            return as_one.take(which, indices)
        first = self._parts[0]
        take_into = self._take_into if as_one is None else as_one.take_into

        def take(part: slice, out: Array) -> None:
            take_into(out, which[part], indices[part])

        return _write(take, path, (len(indices), *first.shape[1:]), first.dtype, memory)

    def _take_into(self, out: Array, which: Array, indices: Array) -> None:
        for each in np.unique(which):
            part = self._parts[each]
            slots = np.flatnonzero(which == each)
            rows = indices[slots] - self._starts[each]
            if isinstance(part, np.ndarray) and out[0].nbytes >= _LARGE_ROW:
                for slot, row in zip(slots.tolist(), rows.tolist()):
                    out[slot] = part[row]
            else:
                out[slots] = part[rows]

    def _rows(self, which: Array, indices: Array) -> list[Any]:
        parts = map(self._parts.__getitem__, which.tolist())
        return list(map(operator.getitem, parts, (indices - self._starts[which]).tolist()))


def row_type(column: Any) -> object:
    """Columns with equal row types can be gathered into one batch."""
    return (str(column.dtype), column.shape[1:]) if _is_numeric(column) else column is None


def _is_numeric(column: Any) -> bool:
    dtype = column.dtype if isinstance(column, np.ndarray | Stored) else None
    return isinstance(dtype, np.dtype) and leaves.is_numeric(dtype)


def as_column(value: Any, path: Path) -> Any:
    """`value` as something with one row for each example, or None if it has no rows."""
    if isinstance(value, list) and not leaves.is_column(value):
        _check_no_arrays(value, path)
    if foreign.is_images(value):
        return value
    if (stored := stores.wrap(value, path)) is not None:
        return stored
    if isinstance(value, list):
        array = leaves.as_array(value, path)
        return value if array is None else array
    if lazy_jax.is_key(value):
        return value if value.ndim else None
    array = None if isinstance(value, type) else foreign.to_numpy(value, path)
    return None if array is None or not array.ndim else np.asarray(array)


def _check_no_arrays(rows: list[Any], path: Path) -> None:
    found, _ = tree.flatten(rows, leaves.is_leaf)
    if any(hasattr(x, "shape") and not isinstance(x, np.generic) for x in found.values()):
        raise ValueError(
            f"{tree.describe(path, 'dataset')} is a list that holds arrays, which could be "
            "examples or columns. For examples, pass np.stack(arrays), or np.fromiter(examples, "
            "object) if they are records or differ in shape. For columns, pass a tuple."
        )


def read_row(column: Any, index: Any) -> Any:
    """A copy, which a transform may change in place."""
    if column is None:
        return None
    if isinstance(column, list) and isinstance(index, list | np.ndarray) and np.ndim(index):
        return [read_row(column, each) for each in np.asarray(index)]
    row = column[index]
    if type(row) is np.ndarray and row.dtype != object:
        return row.copy()
    return row if isinstance(row, _SCALARS) else copy_arrays(row)


def read_rows(column: Any, path: Path, indices: Array, memory: Memory) -> Batch:
    """What collating each of the rows would give."""
    if column is None:
        return None
    if isinstance(column, np.ndarray):
        if leaves.is_numeric(column.dtype):
            return _take(column, path, indices, memory)
        return _collated(column[indices], path, memory)
    if isinstance(column, Stored):
        rows = column[indices]
        return rows if leaves.is_numeric(rows.dtype) else _collated(rows, path, memory)
    if len(indices) > 1:  # One loop in C, in which the waits for memory overlap.
        return _collated(list(operator.itemgetter(*indices.tolist())(column)), path, memory)
    return _collated([column[index] for index in indices], path, memory)


def _collated(rows: Array | list[Any], path: Path, memory: Memory) -> Batch:
    """Rows that are not numbers. Strings and dates stay a list."""
    if isinstance(rows, np.ndarray):
        kind = rows.dtype.kind if rows.ndim == 1 else None
        rows = rows.tolist() if kind in ("O", "T") else list(rows)
        if kind in ("M", "S", "U"):
            return rows
    if leaves.are_text_or_dates(set(map(type, rows))):
        return rows
    return collate_into(Collate(), rows, memory, path)


def _take(column: Array, path: Path, indices: Array, memory: Memory) -> AnyArray:
    # `take` is the faster, but first copies the whole of a strided array.
    is_dense = column.flags.c_contiguous and column.flags.aligned
    row_bytes = column.nbytes // (len(column) or 1)
    if row_bytes * len(indices) < LARGE and not memory.is_for_stack:
        return column.take(indices, axis=0) if is_dense else column[indices]
    check_range(indices, len(column))

    def take(part: slice, out: Array) -> None:
        if is_dense:  # In its default mode, `take` writes through a buffer of its own.
            column.take(indices[part], axis=0, out=out, mode="wrap")
        elif row_bytes < _LARGE_ROW:
            out[...] = column[indices[part]]
        else:
            for row, index in zip(out, indices[part]):
                row[...] = column[index]

    return _write(take, path, (len(indices), *column.shape[1:]), column.dtype, memory)


def _write(
    take: Callable[[slice, Array], None], path: Path, shape: Shape, dtype: DType, memory: Memory
) -> AnyArray:
    """An array in `memory`, of which `take` fills each run of rows."""
    if (by_device := memory.empty_pieces(path, shape, dtype)) is not None:
        by_device.fill(take, memory)
        return by_device
    rows = memory.empty(shape, dtype)
    memory.share(lambda part: take(part, rows[part]), shape[0], rows.nbytes)
    return rows
