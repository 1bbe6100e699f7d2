"""Pickles a dataset's arrays so that views stay views, and mapped files stay mapped."""

import collections
import contextlib
import itertools
import os
import weakref
from collections.abc import Container
from typing import Any

import numpy as np

from prefetch._interop import pytorch
from prefetch._processes.wire import pickling, strict
from prefetch._processes.wire.pickling import Call, Packer
from prefetch._types import Array

# The address and size of the array under some views.
OwnerKey = tuple[int, int]

_LEAST_SHARED = 1024
_SAMPLES = 16
_SAMPLE_BYTES = 64

# In a worker, the mappings of the files that came by name. Each holds one descriptor.
mapped_files: weakref.WeakSet[Any] = weakref.WeakSet()


class ViewPacker(Packer):
    """Sends views of a mapped file by its name, and overlapping views as the array under them.

    Args:
        room: How many bytes it may copy. If given, it raises `Unfaithful` where that applies.
        as_wholes: Owners that are known to have views which overlap.
    """

    def __init__(self, room: float | None, as_wholes: Container[OwnerKey] = ()) -> None:
        super().__init__(_LEAST_SHARED, set())
        self.room = room
        self._copied = 0
        self._as_wholes = as_wholes
        self._apart: dict[OwnerKey, list[Array]] = {}  # The views that have gone on their own.
        self._bytes: collections.Counter[OwnerKey] = collections.Counter()
        self._wholes: dict[OwnerKey, Call] = {}

    def overlapping_owners(self) -> set[OwnerKey]:
        """The owners whose views share memory here, but would not in the packet."""
        return {key for key, views in self._apart.items() if key in self._wholes or _overlap(views)}

    def reduce_array(self, array: Array) -> Any:
        owner = _owner(array)
        ordinary = type(array) in (np.ndarray, np.memmap) and pickling.is_raw(array)
        if not ordinary or not array.size or not owner.flags.forc or owner.dtype.hasobject:
            return self._copy(array)
        start = owner.ctypes.data
        key = (start, owner.nbytes)
        if key not in self._bytes and (file := _mapped_file(owner)):
            self._wholes[key] = file
        self._bytes[key] += array.nbytes
        if key not in self._wholes:
            if self._bytes[key] <= owner.nbytes and key not in self._as_wholes:
                self._apart.setdefault(key, []).append(array)
                return self._copy(array)
            rebuild, arguments = self._copy(_bytes_of(owner))
            self._wholes[key] = Call(rebuild, *arguments)
        whole = self._wholes[key]
        offset = array.ctypes.data - start
        return _view, (whole, array.shape, array.dtype, offset, array.strides, type(array))

    def _copy(self, array: Array) -> Any:
        if self.room is not None:
            owner = _owner(array)
            if getattr(owner, "mode", None) != "c":  # A memmap whose changes are private.
                strict.check_buffer(owner.base)
            self._copied += array.nbytes
            strict.check_size(self._copied, self.room)  # Before a strided view is gathered.
        return super().reduce_array(array)

    def reducer_override(self, value: Any) -> Any:
        if self.room is not None:
            strict.check_object(value)
        if pytorch.is_plain_tensor(value):
            return pickling.reduce_tensor(value, over_storage=True)
        return super().reducer_override(value)


def _bytes_of(owner: Array) -> Array:
    return np.asarray(owner).ravel("K").view(np.uint8)


def _overlap(views: list[Array]) -> bool:
    if len(views) == 1:  # Most are, and a dataset may hold millions.
        return False
    bounds = sorted(map(np.lib.array_utils.byte_bounds, views))
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(bounds))


def _map_file(path: str, mode: Any, offset: int, size: int) -> Array:
    array = np.memmap(path, np.uint8, mode, offset, (size,))
    mapped_files.add(array.base)
    return array


def _owner(array: Array) -> Array:
    owner = array
    base: Any = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            owner = base
        base = getattr(base, "base", None)  # A strided view has a plain object in its chain.
    return owner


def _mapped_file(owner: Array) -> Call | None:
    """The file that `owner` maps, if it still has that name and `owner` holds no change to it."""
    if not isinstance(owner, np.memmap) or not owner.filename or owner.mode == "c":
        return None
    path = os.path.abspath(owner.filename)
    flat = _bytes_of(owner)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for start in np.linspace(0, max(0, len(flat) - _SAMPLE_BYTES), _SAMPLES, dtype=np.int64):
            sample = flat[start : start + _SAMPLE_BYTES].tobytes()
            if os.pread(file.fileno(), len(sample), owner.offset + start) != sample:
                return None
        return Call(_map_file, path, "r" if owner.mode == "r" else "r+", owner.offset, owner.nbytes)
    return None


def _view(whole: Array, shape: Any, dtype: Any, offset: int, strides: Any, kind: type) -> Array:
    if kind is np.ndarray or not isinstance(whole, np.memmap):
        return np.ndarray(shape, dtype, whole, offset, strides)
    view: Any = np.ndarray.__new__(np.memmap, shape, dtype, whole, offset, strides)
    view.__array_finalize__(whole)  # For `filename` and `flush`.
    return view  # type: ignore[no-any-return]
