"""Pickles a dataset's arrays so that views stay views, and mapped files stay mapped.

For `processes=None` it refuses what a copy would not serve for: device arrays, shared memory, and
arrays that do not fit in memory twice.
"""

import collections
import contextlib
import itertools
import math
import mmap
import os
import pathlib
import sys
import weakref
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from prefetch._cores import cgroups
from prefetch._interop import lazy_jax, pytorch
from prefetch._processes.wire import pickling
from prefetch._processes.wire.pickling import Call, Packer
from prefetch._types import Array

# The address and size of the array under some views.
OwnerKey = tuple[int, int]

_LEAST_SHARED = 1024
_SAMPLES = 16
_SAMPLE_BYTES = 64

_MEMINFO = pathlib.Path("/proc/meminfo")
# Its limit, its usage, and the entry of memory.stat that counts the page cache within that usage.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file")
_CGROUP_V2 = ("memory.max", "memory.current", "{}_file")
# The rest is for the workers themselves, and for their batches.
_SHARE_OF_FREE_MEMORY = 0.8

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
                check_buffer(owner.base)
            self._copied += array.nbytes
            check_size(self._copied, self.room)  # Before a strided view is gathered.
        return super().reduce_array(array)

    def reducer_override(self, value: Any) -> Any:
        if self.room is not None:
            check_object(value)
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


class Unfaithful(TypeError):
    """Raised while pickling for `processes=None`, which then reads on a thread."""

    in_global: tuple[object, str] | None = None  # The value and name, if a global is at fault.


def check_object(value: Any) -> None:
    is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_tensor:
        on_device = not (value.is_cpu or value.is_meta)
    else:
        on_device = lazy_jax.is_array(value) or hasattr(type(value), "__cuda_array_interface__")
    if on_device:
        raise Unfaithful("it is a device array, and a worker process has no accelerator")
    if is_tensor and value.layout == sys.modules["torch"].strided and value.is_shared():
        raise Unfaithful("it is in shared memory, and a copy would not see later changes")


def check_buffer(buffer: object) -> None:
    """`buffer` is what holds the memory of an array that is to be copied."""
    if isinstance(buffer, memoryview):
        buffer = buffer.obj
    is_writable_map = isinstance(buffer, mmap.mmap) and not memoryview(buffer).readonly
    if is_writable_map or is_from_multiprocessing(buffer):
        raise Unfaithful("it is in shared memory, and a copy would not see later changes")


def is_from_multiprocessing(value: object) -> bool:
    """With `lock=False`, its Value and Array are ctypes objects that hold one of its own."""
    is_ctypes = any(kind.__module__ == "_ctypes" for kind in type(value).__mro__)
    parts = [value, *getattr(value, "__dict__", {}).values()] if is_ctypes else [value]
    return any(type(part).__module__.startswith("multiprocessing.") for part in parts)


def check_size(size: int, room: float) -> None:
    if size > room:
        raise Unfaithful(
            f"a copy takes at least {size / 1e6:,.0f} MB, and only {room / 1e6:,.0f} MB of memory "
            "can be spared"
        )


def room_for_a_copy() -> float:
    """In bytes, within the container's limit."""
    return _SHARE_OF_FREE_MEMORY * min([_free_on_machine(), *_free_in_cgroups()])


def _free_on_machine() -> float:
    with contextlib.suppress(OSError, KeyError):
        return 1024 * _table(_MEMINFO)["MemAvailable:"]
    with contextlib.suppress(OSError, ValueError):  # macOS says only how much there is in all.
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2
    return math.inf


def _free_in_cgroups() -> Iterator[int]:
    for folder, is_v1 in cgroups("memory"):
        *names, cache = _CGROUP_V1 if is_v1 else _CGROUP_V2
        with contextlib.suppress(OSError, ValueError, KeyError):  # It has no limit.
            limit, usage = (int((folder / name).read_text()) for name in names)
            stat = _table(folder / "memory.stat")
            yield limit - usage + stat[cache.format("active")] + stat[cache.format("inactive")]


def _table(file: pathlib.Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, file.read_text().splitlines())}
