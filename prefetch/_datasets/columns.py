"""The columns of an `ArrayDataset`: in memory, or in a store that is read on demand."""

import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from prefetch._batch import foreign, leaves, tree
from prefetch._batch.collate import Collate, collate_into
from prefetch._batch.ownership import IMMUTABLE, deep_copy
from prefetch._datasets import stores
from prefetch._datasets.stores import Stored, check_range
from prefetch._interop import lazy_jax
from prefetch._memory.buffers import address_of
from prefetch._memory.memory import LARGE, Memory
from prefetch._types import AnyArray, Array, Batch, DType, Path, Shape

_LARGE_ROW = 2**14  # Bytes from which a loop over rows costs less than a second copy.


class Joined:
    """Non-empty columns of one `row_type`, end to end."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self._is_numeric = _is_numeric(parts[0])
        self._as_one = _JoinedArrays(parts) if _can_join(parts) else None

    def read(self, path: Path, which: Array, indices: Array, memory: Memory) -> Batch:
        """`read_rows`, given which part each index lies in."""
        as_one, first = self._as_one, self._parts[0]
        if not self._is_numeric:
            rows = self._rows(which, indices) if as_one is None else as_one.take(which, indices)
            return _collated(rows, path, memory)
        if as_one is not None and as_one.row_bytes * len(indices) < LARGE:
            return as_one.take(which, indices)

        def take(part: slice, out: Array) -> None:
            if as_one is None:
                self._take_into(out, which[part], indices[part])
            else:
                out[...] = as_one.take(which[part], indices[part])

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
    return row if type(row) in IMMUTABLE else deep_copy(row)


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
    return _collated(list(map(column.__getitem__, indices.tolist())), path, memory)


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


class _JoinedArrays:
    """Arrays that `_can_join`. Each row is found by its address, so their number costs nothing."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays = arrays  # The window does not keep them alive.
        first = arrays[0]
        self._row = np.dtype((first.dtype, first.shape[1:]))
        self.row_bytes = self._row.itemsize
        stride = first.strides[0]
        addresses = np.array([address_of(array) for array in arrays])
        lengths = np.array([len(array) for array in arrays])
        lowest = int(addresses.min())
        starts = addresses - lowest
        # The window has a row every `step` bytes, also between the arrays, where nothing may be
        # read. So it must never leave this class.
        self._is_dense = stride == self.row_bytes and not (starts % stride).any()
        step = stride if self._is_dense else 1
        count = int((starts + (lengths - 1) * stride).max()) // step + 1
        layout = {"typestr": f"|V{self.row_bytes}", "shape": (count,), "strides": (step,)}
        interface = {"version": 3, "data": (lowest, True), **layout}
        self._window = np.asarray(SimpleNamespace(__array_interface__=interface))
        self._origins = (starts - (np.cumsum(lengths) - lengths) * stride) // step
        self._steps_per_row = stride // step

    def take(self, which: Array, indices: Array) -> Array:
        """The rows at `indices`, each of which must lie in the array that `which` says."""
        positions = self._origins.take(which)
        if self._is_dense:  # `take` is the faster, but would first copy any other window whole.
            rows = self._window.take(positions + indices)
        else:
            rows = self._window[positions + indices * self._steps_per_row]
        return np.ndarray((len(indices), *self._row.shape), self._row.base, rows)


def _can_join(parts: list[Any]) -> bool:
    """Whether they are arrays of plain bytes, with dense rows of one type at one stride."""
    first = parts[0]
    if type(first) is not np.ndarray or first.dtype.kind not in "biufcmMSUV":
        return False
    if first.dtype.hasobject or first.strides[0] <= 0:
        return False
    if not 0 < math.prod(first.shape[1:]) * first.itemsize < _LARGE_ROW:
        return False
    return all(
        type(part) is np.ndarray
        and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:])
        and part.strides[0] == first.strides[0]
        and part[:1].flags.c_contiguous
        for part in parts
    )
