"""What a worker of the user's executor runs. It keeps its latest few copies of the work."""

import dataclasses
import os
import secrets
import threading
import time
from collections.abc import Sequence

from prefetch._processes.wire import pickling, protocol, settings
from prefetch._processes.wire.pickling import Packer, Packet
from prefetch._processes.wire.protocol import Reply
from prefetch._processes.worker.running import run_tasks
from prefetch._processes.worker.seeding import Seeder
from prefetch._processes.worker.work_copy import WorkCopy, no_collection

IN_THIS_PROCESS = (
    "The executor runs its tasks in this process, where they would reseed your own RNGs. Give it "
    "worker processes, or leave it out and use threads."
)
_MOST_COPIES = 8
_INTERPRETER = secrets.token_hex(8)  # A pid may be the same on another machine.


@dataclasses.dataclass(frozen=True)
class Supplies:
    """What a worker gets once in a pass. `work` is None for one that only lacks messages."""

    begin: protocol.Begin
    work: Packet | None
    modules: tuple[str, ...]
    messages: Sequence[Packet]


@dataclasses.dataclass(frozen=True)
class Request:
    """One task. Not a tuple, which Dask would search for tasks of its own.

    Attributes:
        number: Makes it unique, since Dask merges submissions that are equal.
        copy: Names the copy of the work, and so the pass.
        ended: Copies that will get no more tasks.
        messages: How many that copy must have received.
    """

    sender: str
    number: int
    copy: str
    ended: Sequence[str]
    messages: int
    task: Packet
    supplies: Supplies | None


@dataclasses.dataclass(frozen=True)
class Lacks:
    """The answer of a worker that needs `Supplies` first."""

    worker: str
    has_work: bool


@dataclasses.dataclass
class _Copy:
    work: WorkCopy
    begin: protocol.Begin
    messages: int = 0


class _Worker:
    def __init__(self) -> None:
        self._mirror = settings.Mirror(lambda _: None)
        self._seeder = Seeder()
        self._copies: dict[str, _Copy] = {}  # The one that was last used comes last.

    def run(self, request: Request) -> Reply | Lacks:
        latest = next(reversed(self._copies), None)
        for name in request.ended:
            self._copies.pop(name, None)
        supplies = request.supplies
        copy = self._copies.pop(request.copy, None)
        if copy is None:
            if supplies is None or supplies.work is None:
                return Lacks(process_name(), has_work=False)
            copy = _Copy(WorkCopy(self._mirror, self._seeder), supplies.begin)
            self._mirror.enter(copy.begin.settings)
            with no_collection():
                copy.work.load(supplies.work, supplies.modules, strict=False, age=0)
            latest = None
        if latest != request.copy:
            self._mirror.enter(copy.begin.settings)
            copy.work.start(copy.begin)
        self._copies = dict([*self._copies.items(), (request.copy, copy)][-_MOST_COPIES:])
        # A module's RNG may have come with any of them.
        self._seeder.switch_to(*(each.work.rngs for each in self._copies.values()))
        for message in supplies.messages[copy.messages :] if supplies else ():
            copy.messages += 1
            copy.work.work.receive(pickling.unpack(message))
        if copy.messages < request.messages:
            return Lacks(process_name(), has_work=True)
        began, cpu = time.perf_counter(), time.process_time()
        status = memoryview(bytearray(32)).cast("q")  # No parent reads it.
        reply = run_tasks(copy.work.work, protocol.RunTasks([request.task]), None, status)
        return reply._replace(seconds=time.perf_counter() - began, cpu=time.process_time() - cpu)


_turn = threading.Lock()  # An executor's threads share the copies and the global RNGs.
_workers: dict[str, _Worker] = {}  # By process, since a fork copies this.


def run(request: Request) -> Reply | Lacks:
    try:
        name = process_name()
        if request.sender == name:
            raise ValueError(IN_THIS_PROCESS)
        with _turn:
            if name not in _workers:
                _workers[name] = _Worker()
            return _workers[name].run(request)
    except Exception as error:
        return Reply(None, Packer(protocol.LEAST_SHARED).pack(error))


def process_name() -> str:
    return f"{_INTERPRETER}-{os.getpid()}"
