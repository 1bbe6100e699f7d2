"""What a worker is doing, kept where the parent can read it after a crash."""

import os

from prefetch._memory.shared_files import map_file, new_file

_TEXT_OFFSET = 64
_MOST_TEXT = 2**14

# What `Status.PART` holds while the worker is not on a record.
IDLE = -1
COLLATING = -2  # Or unpickling the task, or pickling its result.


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
        self.numbers = memoryview(map_file(descriptor)).cast("B")[:_TEXT_OFFSET].cast("q")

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
