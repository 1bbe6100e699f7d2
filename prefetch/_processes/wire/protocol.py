"""What a parent and a worker process exchange: requests, replies and a status page.

A worker serves its requests one at a time, and in order.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from prefetch._memory.shared_files import map_file, new_file
from prefetch._processes.wire.pickling import Packet, unpack
from prefetch._processes.wire.settings import Settings
from prefetch._processes.wire.shipping import Shipment
from prefetch._workers.tasks import Failure

# A batch's array stays in shared memory from this size on. Smaller ones are copied, so that whoever
# keeps a batch's labels does not keep its images.
LEAST_SHARED = 2**15
_TEXT_OFFSET = 64
_MOST_TEXT = 2**14

# What `Status.PART` holds while the worker is not on a record.
IDLE = -1
COLLATING = -2  # Or unpickling the task, or pickling its result.


class Import(NamedTuple):
    """Has a new template import a module while the work is still being pickled. It has no reply."""

    settings: Settings
    module: str


class Prepare(NamedTuple):
    """Has the template import what a pass will need."""

    settings: Settings
    shipped: Sequence[str]
    seen_in_workers: Sequence[str]


class Load(NamedTuple):
    """Unpickles the copy that workers are then forked with. The arena comes along."""

    shipment: Shipment


class Fork(NamedTuple):
    """The new process's descriptors come along."""


class AwaitExit(NamedTuple):
    """Asks the template how a process that descends from it has ended."""

    pid: int


class Begin(NamedTuple):
    """Starts a pass. With a shipment, whose arena comes along, it starts on a new copy."""

    shipment: Shipment | None
    settings: Settings
    worker: int
    workers: int
    key: tuple[Any, ...]
    dataset_epoch: object


class End(NamedTuple):
    """Ends a pass. It has no reply. A forked worker that does not keep its copy exits."""

    keeps_copy: bool


class Notify(NamedTuple):
    message: Packet


class RunTasks(NamedTuple):
    tasks: Sequence[Packet]


ForTemplate = Import | Prepare | Load | Fork | AwaitExit
Request = ForTemplate | Begin | End | Notify | RunTasks
Unanswered = Import | End


class Envelope(NamedTuple):
    """A request, with the shared buffer that it may write to.

    A buffer's descriptor comes with its first use. `retired` lists those that will have no more.
    """

    number: int
    request: Request
    buffer: int | None
    retired: Sequence[int]


class Reply(NamedTuple):
    """A packet for each task, or else the error that stopped the request.

    Attributes:
        packets: None if the request was cancelled or failed.
        error: What it raised, if it failed.
        seconds: How long the tasks took,
        cpu: and how much of that on a core.
        needed: The size of a buffer that would have held all its large arrays.
        answer: What keeps the process from being forked, the new pid or the exit code.
        imported: The installed modules that are new in this process.
    """

    packets: Sequence[Packet] | None = ()
    error: Packet | None = None
    seconds: float = 0.0
    cpu: float = 0.0
    needed: int = 0
    answer: Any = None
    imported: Sequence[str] = ()


def unpack_result(packet: Packet, shared: Any = None) -> object:
    try:
        return unpack(packet, shared)
    except Exception as error:
        error.add_note("Raised in unpickling a result from a worker process.")
        return Failure(error)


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
