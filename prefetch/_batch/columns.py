"""The columns of an `ArrayDataset`: in memory, or in a store that is read on demand."""

import importlib
import math
import os
import sys
from typing import Any

import numpy as np

from prefetch._batch import foreign, leaves
from prefetch._batch.collate import Collate, collate_into
from prefetch._batch.copies import copy_arrays
from prefetch._interop import lazy_jax
from prefetch._memory import stack_memory
from prefetch._memory.memory import LARGE, Memory
from prefetch._types import AnyArray, Array, Batch, Path

_LARGE_ROW = 2**14  # Bytes from which a loop over rows costs less than a second copy.


class Stored:
    """An HDF5, zarr or dask array. Only the rows that are asked for are read."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._rows: int = array.shape[0]

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            row = self._open()[range(self._rows)[index]]
            return row if isinstance(row, leaves.TEXT) else np.asarray(row)[()]
        if isinstance(index, tuple):
            return np.asarray(self._open()[index])
        index = np.arange(self._rows)[index] if _selects_by_position(index) else np.asarray(index)
        _check_range(index, self._rows)
        wanted, order = np.unique(
            index % self._rows, return_inverse=True
        )  # HDF5 needs them sorted.
        return np.asarray(self._open()[wanted])[order]

    def _open(self) -> Any:
        return self._array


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


def as_column(value: Any, path: Path) -> Any:
    """`value` as something with one row for each example, or None if it has no rows."""
    if isinstance(value, Stored) or foreign.is_images(value):
        return value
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
    if isinstance(column, Stored):
        column = column[indices]
        if leaves.is_numeric(column.dtype):
            return column
        indices = np.arange(len(column))
    if isinstance(column, np.ndarray) and leaves.is_numeric(column.dtype):
        return _take(column, path, indices, memory)
    rows = [column[index] for index in indices]
    return collate_into(Collate(), rows, memory)


def _take(column: Array, path: Path, indices: Array, memory: Memory) -> AnyArray:
    # `take` is the faster, but first copies the whole of a strided array.
    is_dense = column.flags.c_contiguous and column.flags.aligned
    row_bytes = math.prod(column.shape[1:]) * column.itemsize
    shape = (len(indices), *column.shape[1:])
    by_device = stack_memory.empty_pieces(memory, path, shape, column.dtype)
    if by_device is None and row_bytes * len(indices) < LARGE:
        return column.take(indices, axis=0) if is_dense else column[indices]
    _check_range(indices, len(column))

    def take(part: slice, out: Array) -> None:
        if is_dense:  # In its default mode, `take` writes through a buffer of its own.
            column.take(indices[part], axis=0, out=out, mode="wrap")
        elif row_bytes < _LARGE_ROW:
            out[...] = column[indices[part]]
        else:
            for row, index in zip(out, indices[part]):
                row[...] = column[index]

    if by_device is not None:
        by_device.fill(take, memory)
        return by_device
    rows = memory.empty(shape, column.dtype)
    memory.share(lambda part: take(part, rows[part]), len(indices), rows.nbytes)
    return rows


def _check_range(indices: Array, rows: int) -> None:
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
