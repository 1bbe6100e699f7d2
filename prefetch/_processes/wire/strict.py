"""Finds what pickle can copy to a worker, though a copy would not serve as the original does."""

import contextlib
import math
import mmap
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

from prefetch._cores import cgroups
from prefetch._interop import lazy_jax

_MEMINFO = pathlib.Path("/proc/meminfo")
# Its limit, its usage, and the entry of memory.stat that counts the page cache within that usage.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file")
_CGROUP_V2 = ("memory.max", "memory.current", "{}_file")
# The rest is for the workers themselves, and for their batches.
_SHARE_OF_FREE_MEMORY = 0.8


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
