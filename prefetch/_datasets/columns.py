"""The columns of an `ArrayDataset`: in memory, or in a store that is read on demand."""

import importlib
import math
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch._batch import foreign, leaves
from prefetch._batch.collate import Collate, collate_into
from prefetch._batch.copies import copy_arrays
from prefetch._batch.limits import check_fits
from prefetch._datasets import joined_arrays
from prefetch._interop import lazy_jax
from prefetch._memory import stack_memory
from prefetch._memory.memory import LARGE, Memory
from prefetch._types import AnyArray, Array, Batch, DType, Path, Shape

_LARGE_ROW = 2**14  # Bytes from which a loop over rows costs less than a second copy.


class Stored:
    """An HDF5, zarr or dask array. Only the rows that are asked for are read."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._rows: int = array.shape[0]

    @property
    def dtype(self) -> Any:
        return getattr(self._open(), "dtype", None)

    @property
    def shape(self) -> Shape:
        return tuple(self._open().shape)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            row = self._open()[range(self._rows)[index]]
            return row if isinstance(row, leaves.TEXT) else np.asarray(row)[()]
        if isinstance(index, tuple):
            return np.asarray(self._open()[index])
        index = np.arange(self._rows)[index] if _selects_by_position(index) else np.asarray(index)
        check_range(index, self._rows)
        wanted, order = np.unique(
            index % self._rows, return_inverse=True
        )  # HDF5 needs them sorted.
        return np.asarray(self._open()[wanted])[order]

    def _open(self) -> Any:
        return self._array


class _Sparse(Stored):
    """A SciPy matrix, whose rows are made dense as they are read."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return self._array[[index]].toarray()[0]
        return self._array[index].toarray()


class _StoredInHdf5(Stored):
    """Opens its file again if that has been closed, and so can also be pickled."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._filename = os.path.abspath(array.file.filename)
        self._name = array.name
        self._is_being_written = False

    def __getstate__(self) -> dict[str, object]:
        is_being_written = bool(self._array) and self._array.file.mode != "r"
        return {**vars(self), "_array": None, "_is_being_written": is_being_written}

    def _open(self) -> Any:
        if not self._array:
            try:
                self._array = importlib.import_module("h5py").File(self._filename, "r")[self._name]
            except (OSError, KeyError) as error:
                raise OSError(
                    f"ArrayDataset reads {self._name!r} on demand, and cannot open "
                    f"{self._filename} again. {self._remedy(error)}, or pass array[:] to load it."
                ) from error
        return self._array

    def _remedy(self, error: Exception) -> str:
        is_locked = isinstance(error, BlockingIOError)
        if is_locked or (self._is_being_written and os.path.exists(self._filename)):
            return (
                "It is open for writing, so no other process can read it. Close it, or open it "
                'with mode "r"'
            )
        return "It has gone or changed, or was only in memory. Keep it open and use threads"


class Joined:
    """Columns of one `row_type`, end to end. None is empty."""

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
    """What columns must share, for a batch to be alike from whichever of them it is read."""
    if _is_numeric(column):
        return str(column.dtype), column.shape[1:]
    return column is None


def _is_numeric(column: Any) -> bool:
    dtype = column.dtype if isinstance(column, np.ndarray | Stored) else None
    return isinstance(dtype, np.dtype) and leaves.is_numeric(dtype)


def as_column(value: Any, path: Path) -> Any:
    """`value` as something with one row for each example, or None if it has no rows."""
    if isinstance(value, Stored) or foreign.is_images(value):
        return value
    if foreign.is_sparse(value):
        return _Sparse(value.tocsr())
    if not isinstance(value, np.ndarray) and _is_stored(value):
        return _StoredInHdf5(value) if _is_hdf5(value) else Stored(value)
    array = leaves.as_array(value, path)
    if array is None and isinstance(value, list):
        return value
    if array is None and not isinstance(value, type):
        array = foreign.to_numpy(value, path)  # Of strings or lists, say.
        if array is not None:
            foreign.check_integers(value, array, path)
    if array is None or not array.ndim:
        return None
    return array if lazy_jax.is_key(array) else np.asarray(array)


def read_row(column: Any, index: Any) -> Any:
    """A copy, which a transform may change in place."""
    if column is None:
        return None
    if isinstance(column, list) and isinstance(index, list | np.ndarray) and np.ndim(index):
        return [read_row(column, each) for each in np.asarray(index)]
    row = column[index]
    if type(row) is np.ndarray and row.dtype != object:
        return row.copy()
    if isinstance(row, (*leaves.NUMBERS, *leaves.TEXT)):
        return row
    return copy_arrays(row)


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
    row_bytes = math.prod(column.shape[1:]) * column.itemsize
    if row_bytes * len(indices) < LARGE and not stack_memory.is_for_stack(memory):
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
    check_fits(f"A batch of {shape[0]} examples", math.prod(shape) * dtype.itemsize)
    by_device = stack_memory.empty_pieces(memory, path, shape, dtype)
    if by_device is not None:
        by_device.fill(take, memory)
        return by_device
    rows = memory.empty(shape, dtype)
    memory.share(lambda part: take(part, rows[part]), shape[0], rows.nbytes)
    return rows


def check_range(indices: Array, rows: int) -> None:
    if indices.size and not -rows <= indices.min() <= indices.max() < rows:
        raise IndexError(
            f"The indices run from {indices.min()} to {indices.max()}, but there are {rows} rows."
        )


def _is_stored(value: Any) -> bool:
    is_on_disk = _is_hdf5(value) or getattr(value, "chunks", None) is not None
    return is_on_disk and bool(getattr(value, "shape", ()))


def _is_hdf5(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("h5py"), "Dataset", ()))


def _selects_by_position(index: Any) -> bool:
    return isinstance(index, slice) or np.asarray(index).dtype == bool
