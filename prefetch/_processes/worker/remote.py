"""What a worker of the user's executor runs. It keeps its latest few copies of the work."""

import dataclasses
import os
import secrets
import threading
from collections.abc import Sequence

from prefetch._processes.wire import pickling, protocol, settings
from prefetch._processes.wire.pickling import Packer, Packet
from prefetch._processes.wire.protocol import Reply
from prefetch._processes.worker.seeding import Seeder
from prefetch._processes.worker.work_copy import WorkCopy, no_collection, run_tasks

IN_THIS_PROCESS = (
    "The executor runs its tasks in this process, where they would reseed your own RNGs. Give it "
    "worker processes, or leave it out and use threads."
)
_MOST_COPIES = 8
_INTERPRETER = secrets.token_hex(8)  # A pid may be the same on another machine.


def process_name() -> str:
    return f"{_INTERPRETER}-{os.getpid()}"


@dataclasses.dataclass(frozen=True)
class Request:
    """One task. Not a tuple, which Dask would search for tasks of its own.

    Attributes:
        copy: Names the copy of the work, and so the pass.
        ended: Copies that will get no more tasks.
        messages: How many that copy must have received.
        supplies: For a worker that has said it lacks them: the start of the pass, with the work if
            it lacks that too, and all the messages.
        nonce: Makes it unique, since Dask merges submissions that are equal.
    """

    copy: str
    ended: Sequence[str]
    messages: int
    task: Packet
    supplies: tuple[protocol.Begin, Sequence[Packet]] | None
    sender: str = dataclasses.field(default_factory=process_name)
    nonce: str = dataclasses.field(default_factory=secrets.token_hex)


@dataclasses.dataclass(frozen=True)
class Lacks:
    """The answer of a worker that needs supplies first."""

    worker: str
    has_work: bool


class _Copy(WorkCopy):
    request: protocol.Begin
    messages = 0


class _Worker:
    def __init__(self) -> None:
        self._mirror = settings.Mirror(lambda _: None)
        self._seeder = Seeder()
        self._copies: dict[str, _Copy] = {}  # The one that was last used comes last.

    def run(self, request: Request) -> Reply | Lacks:
        latest = next(reversed(self._copies), None)
        for name in request.ended:
            self._copies.pop(name, None)
        begin, messages = request.supplies or (None, ())
        copy = self._copies.pop(request.copy, None)
        if copy is None:
            if begin is None or begin.shipment is None:
                return Lacks(process_name(), has_work=False)
            copy = _Copy(self._mirror, self._seeder)
            copy.request = begin._replace(shipment=None)
            self._mirror.enter(begin.settings)
            with no_collection():
                copy.load(begin.shipment, None)
            latest = None
        if latest != request.copy:
            copy.begin(copy.request)
        self._copies = dict([*self._copies.items(), (request.copy, copy)][-_MOST_COPIES:])
        # A module's RNG may have come with any of them.
        self._seeder.switch_to([rng for each in self._copies.values() for rng in each.rngs])
        for message in messages[copy.messages :]:
            copy.messages += 1
            copy.work.receive(pickling.unpack(message))
        if copy.messages < request.messages:
            return Lacks(process_name(), has_work=True)
        status = memoryview(bytearray(32)).cast("q")  # No parent reads it.
        return run_tasks(copy.work, [request.task], None, status)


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
