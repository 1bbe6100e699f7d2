"""The shared buffers that workers write batches into."""

import itertools
import mmap
import os
import weakref
from collections.abc import Container
from typing import NamedTuple

from prefetch._memory import shared_files
from prefetch._memory.buffers import Buffer
from prefetch._processes.pickling import Bytes

# When batches outgrow their buffers they vary in size, so the new ones get room to spare.
_HEADROOM = 1.25


class Loan(NamedTuple):
    """The buffer is in use for as long as `array`, or any view of it, is alive."""

    number: int
    descriptor: int
    array: Bytes


class _File:
    def __init__(self, size: int) -> None:
        self.size = size
        self.descriptor = shared_files.new_file(size)
        weakref.finalize(self, os.close, self.descriptor)
        self.buffer = Buffer(mmap.mmap(self.descriptor, size))


class BatchMemory:
    """Buffers of one size, which grows to fit. None is written while a batch in it is held."""

    def __init__(self) -> None:
        self._files: dict[int, _File] = {}
        self._numbers = itertools.count()
        self._size = 0

    def __contains__(self, number: int) -> bool:
        return number in self._files

    def lend(self, size: int, mapped: Container[int] = ()) -> Loan | None:
        """Prefers a pinned buffer, and then one that the worker has `mapped`, to save it faults."""
        if not size:
            return None
        if size > self._size:
            wanted = int(size * _HEADROOM) if self._size else size
            self._size = wanted + -wanted % mmap.PAGESIZE
        for number in self._free():
            if self._files[number].size < self._size:
                del self._files[number]
        free = self._free()
        free = [number for number in free if self._files[number].buffer.is_pinned] or free
        choices = [number for number in free if number in mapped] or free or [self._add()]
        file = self._files[choices[0]]
        return Loan(choices[0], file.descriptor, file.buffer.lend())

    def in_use(self) -> int:
        return len(self._files) - len(self._free())

    def trim(self, most_free: int) -> None:
        """Pinned buffers stay, or every pass would pin them again."""
        for number in self._free()[most_free:]:
            if not self._files[number].buffer.is_pinned:
                del self._files[number]

    def clear(self) -> None:
        self._files.clear()

    def _free(self) -> list[int]:
        return [number for number, file in self._files.items() if file.buffer.is_free()]

    def _add(self) -> int:
        number = next(self._numbers)
        self._files[number] = _File(self._size)
        return number
