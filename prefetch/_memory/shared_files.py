"""Memory that several processes map.

It has no name, so the system frees it when the last of them ends, however that happens, and it
does not count against the size of /dev/shm.
"""

import ctypes
import mmap
import os
import tempfile

_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1
_TEXT_OFFSET = 64
_MOST_TEXT = 2**14

# What `Status.part` holds while the worker is not on a record.
IDLE = -1
JOINING = -2


def new_file(size: int) -> int:
    """The descriptor of `size` bytes of zeros."""
    # conda's Python has no `os.memfd_create`, and a file on a disk could not be pinned.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor: int = create(b"prefetch", _CLOSE_ON_EXEC) if create else -1
    if descriptor < 0:
        descriptor, path = tempfile.mkstemp(prefix="prefetch")
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


def aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


class Status:
    """A page that outlives a worker's crash, and says what it was doing.

    The worker writes its Python stack into the same file, after the numbers.

    Attributes:
        numbers: Indexed by `CANCELLED`, which the parent sets, and by `REQUEST`, `TASK` and
            `PART`: where the worker is, which it sets.
    """

    CANCELLED = 0
    REQUEST = 1
    TASK = 2
    PART = 3

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.numbers = memoryview(mmap.mmap(descriptor, _TEXT_OFFSET)).cast("q")

    @classmethod
    def create(cls) -> "Status":
        status = cls(new_file(_TEXT_OFFSET))
        status.numbers[cls.PART] = IDLE
        status.clear_text()
        return status

    def text(self) -> str:
        return os.pread(self.descriptor, _MOST_TEXT, _TEXT_OFFSET).decode(errors="replace")

    def clear_text(self) -> None:
        os.ftruncate(self.descriptor, _TEXT_OFFSET)
        os.lseek(self.descriptor, _TEXT_OFFSET, os.SEEK_SET)  # The worker shares this position.
