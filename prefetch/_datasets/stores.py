"""Arrays whose rows are read on demand: HDF5, netCDF, zarr, dask, xarray and sparse matrices."""

import functools
import os
import threading
from typing import Any

import numpy as np

from prefetch._batch import foreign
from prefetch._types import Array, Path, Shape

_NETCDF_LOCK = threading.Lock()  # Its C library crashes if two threads are in it.


class Stored:
    """A column that reads only the rows that are asked for."""

    def __init__(self, array: Any, path: Path) -> None:
        self._array = array
        self._path = path
        self.shape: Shape = tuple(array.shape)
        self.dtype = getattr(array, "dtype", None)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            row = range(len(self))[index]
            return self._rows(slice(row, row + 1))[0]
        if isinstance(index, tuple):
            return self._rows(index)
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = np.asarray(index)
        index = np.arange(len(self))[index] if index.dtype == bool else index
        check_range(index, len(self))
        # HDF5 needs them sorted.
        wanted, order = np.unique(index % len(self), return_inverse=True)
        return self._rows(wanted)[order]

    def _rows(self, index: Any) -> Array:
        return np.asarray(foreign.to_numpy(self._read(index), self._path))

    def _read(self, index: Any) -> Any:
        rows = self._array[index]
        return rows.toarray() if foreign.is_sparse(rows) else rows


class _InFile(Stored):
    """Opens its file again if that has been closed, so it can be pickled for a worker."""

    def __init__(self, array: Any, path: Path, filename: str, name: str) -> None:
        super().__init__(array, path)
        self._filename = os.path.abspath(filename)
        self._name = name

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_array": None}

    def _reopened(self, open_file: Any) -> Any:
        try:
            return open_file(self._filename, "r")[self._name]
        except (OSError, LookupError) as error:
            raise OSError(
                f"ArrayDataset reads {self._name!r} on demand, and cannot open {self._filename} "
                "again. If it is open for writing, close it. If it has gone or was only in "
                "memory, pass array[:] to load it."
            ) from error


class _InHdf5(_InFile):
    def _read(self, index: Any) -> Any:
        import h5py

        if not self._array:
            self._array = self._reopened(h5py.File)
        return self._array[index]


class _InNetcdf(_InFile):
    def __init__(self, array: Any, path: Path) -> None:
        group = array.group()
        super().__init__(array, path, group.filepath(), f"{group.path}/{array.name}".lstrip("/"))
        self._file = functools.reduce(lambda x, _: x.parent or x, group.path.split("/"), group)
        self._settings = array.mask, array.scale, array.chartostring
        with _NETCDF_LOCK:  # Scaling changes the dtype, and joining characters the shape.
            first = array[:1]
        self.shape, self.dtype = (len(self), *first.shape[1:]), first.dtype

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_file": None}

    def _read(self, index: Any) -> Any:
        import netCDF4

        with _NETCDF_LOCK:
            if self._file is None or not self._file.isopen():
                self._array = self._reopened(netCDF4.Dataset)
                self._file = self._array.group()
                self._array.set_auto_mask(self._settings[0])
                self._array.set_auto_scale(self._settings[1])
                self._array.set_auto_chartostring(self._settings[2])
            rows = self._array[index]
        return np.ma.filled(rows, np.nan) if rows.dtype.kind == "f" else rows


def wrap(value: Any, path: Path) -> Stored | None:
    """`value` as a column that is read on demand, or None if it is not that kind of array."""
    kind = type(value)
    if isinstance(value, Stored):
        return value
    if foreign.is_sparse(value):
        return Stored(value.tocsr(), path)
    if isinstance(value, np.ndarray | type) or not getattr(value, "shape", ()):
        return None
    if hasattr(kind, "read_direct") and hasattr(kind, "file"):
        return _InHdf5(value, path, value.file.filename, value.name)
    if hasattr(kind, "set_auto_mask"):
        return _InNetcdf(value, path)
    if foreign.axes_of(value):  # xarray indexes faster without the coordinates.
        return Stored(getattr(value, "variable", value), path)
    is_chunked = hasattr(kind, "chunk_layout") or getattr(value, "chunks", None) is not None
    return Stored(value, path) if is_chunked else None


def check_range(indices: Array | range, rows: int) -> None:
    if isinstance(indices, range):
        indices = np.array([*indices[:1], *indices[-1:]])
    if indices.size and not -rows <= indices.min() <= indices.max() < rows:
        raise IndexError(
            f"The indices run from {indices.min()} to {indices.max()}, but there are {rows} rows."
        )
