"""Memory that several processes map.

It has no name, so the system frees it when the last of them ends, however that happens, and it
does not count against the size of /dev/shm.
"""

import ctypes
import functools
import itertools
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

from prefetch._memory.buffers import MAX_BYTES, Buffer, BufferPool, spares_for

_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1
_MAP_FIXED = 0x10

_buffers: "weakref.WeakValueDictionary[int, FileBuffer]" = weakref.WeakValueDictionary()


def new_file(size: int) -> int:
    """The descriptor of `size` bytes of zeros."""
    # conda's Python has no `os.memfd_create`, and a file on a disk could not be pinned.
    create = getattr(_libc(), "memfd_create", None)
    descriptor: int = create(b"prefetch", _CLOSE_ON_EXEC) if create else -1
    if descriptor < 0:
        descriptor, path = tempfile.mkstemp(prefix="prefetch")
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


def map_file(descriptor: int, *, private: bool = False) -> Any:
    """All its bytes. Unlike Python's `mmap`, this keeps no descriptor for each mapping."""
    size = os.fstat(descriptor).st_size
    # The system need not set memory aside for every worker to change every page.
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0) if private else mmap.MAP_SHARED
    address = _map(None, size, flags, descriptor)
    mapping = (ctypes.c_ubyte * size).from_address(address)
    unmap = weakref.finalize(mapping, _libc().munmap, address, size)
    unmap.atexit = False
    return mapping


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def _map(at: int | None, size: int, flags: int, descriptor: int) -> int:
    address: int = _libc().mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class FileBuffer(Buffer):
    """A buffer that a worker can map from its `descriptor`, and then knows by its `number`."""

    _numbers = itertools.count()

    def __init__(self, size: int) -> None:
        self.number = next(self._numbers)
        self.descriptor = new_file(size)
        weakref.finalize(self, os.close, self.descriptor)
        super().__init__(map_file(self.descriptor))
        _buffers[self.number] = self

    def make_private(self) -> None:
        """In a forked child, keeps its writes from its parent."""
        address = ctypes.addressof(self.mapping)
        _map(address, self.size, mmap.MAP_PRIVATE | _MAP_FIXED, self.descriptor)


class FilePool(BufferPool):
    """The buffers that one set of workers writes to. Pinned ones go on to serve other sets."""

    def __init__(self) -> None:
        super().__init__(_find_file_buffer, sys.maxsize, one_size=True)

    def close(self) -> list[Buffer]:
        """No worker may still be writing."""
        buffers = super().close()
        spares_for(FileBuffer).keep(buffers, MAX_BYTES + sum(buffer.size for buffer in buffers))
        return buffers

    def _drop(self, buffers: dict[Buffer, int], buffer: Buffer) -> None:
        super()._drop(buffers, buffer)
        spares_for(FileBuffer).keep([buffer], MAX_BYTES)


def _find_file_buffer(size: int, most: int) -> Buffer:
    return spares_for(FileBuffer).take(size, 2 * size) or FileBuffer(size)


def aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def _retire_those_in_use() -> list[FileBuffer]:
    """A forked child keeps a view of each batch that its parent held, in the same memory."""
    found = [reference() for reference in _buffers.valuerefs()]
    in_use = [buffer for buffer in found if buffer is not None and not buffer.is_free()]
    for buffer in in_use:
        buffer.is_retired = True
    return in_use


def _part_from_parent() -> None:
    for buffer in _retire_those_in_use():
        buffer.make_private()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retire_those_in_use, after_in_child=_part_from_parent)
