"""The worker processes that one pass uses, what each has been sent, and how they are started.

They come from the template where that is safe. It is an interpreter that only imports. For each
pass a fork of it unpickles the work, is forked into the workers, and ends. So they share one copy,
of which the template keeps nothing.
"""

import collections
import contextlib
import math
import select
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from absl import logging

from prefetch._memory.buffers import BufferPool, buffer_of
from prefetch._memory.shared_files import FileBuffer, FilePool
from prefetch._processes.parent.launch import Process
from prefetch._processes.wire import blame, logs, modules, pickling, protocol
from prefetch._processes.wire.pickling import Bytes, Packer, Packet
from prefetch._processes.wire.settings import Settings
from prefetch._processes.wire.shipping import Arena, Shipment

CAN_FORK = sys.platform == "linux"

# A request costs about a tenth of a millisecond, so cheap tasks go several to one of this length.
_REQUEST_SECONDS = 0.002
# A worker has its next request at hand, unless they take so long that it might wait behind one.
_MOST_QUEUED_SECONDS = 0.25
_SMOOTHING = 0.25
_SIZES_KEPT = 64
_SIZES_TO_JUDGE = 4
_LOOK_MILLISECONDS = 20


class SentRequest(NamedTuple):
    """A request that has no reply yet, and what its sender needs to know when one comes."""

    number: int
    purpose: Any
    loan: Bytes | None  # Its buffer is in use for as long as this, or any view of it, is alive.


class WorkerProcess:
    """A worker process, and what it has been sent.

    Attributes:
        blocked: Whether some of it waits for room in the socket.
        has_copy: Whether it holds a copy of the work.
        messages: How many of the stage's messages that copy has been sent.
        tokens: The classes that it knows.
        mapped: The shared buffers that it has.
        modules: Those that a template has been asked to import ahead.
    """

    def __init__(self, process: Process, memory: BufferPool) -> None:
        self.worker = -1  # Until it is given a place.
        self.process = process
        self.pending: collections.deque[SentRequest] = collections.deque()
        self.has_copy = False
        self.blocked = False
        self.messages = 0
        self.tokens: set[int] = set()
        self.mapped: set[int] = set()
        self.modules: set[str] = set()
        self._memory = memory
        self._dropped = memory.dropped
        self._sent = 0

    def borrow(self, size: int) -> Bytes | None:
        """A buffer for it to write to: one that it has mapped if possible, to save it faults."""
        if not size:
            return None
        return self._memory.lend(size, lambda buffer: buffer.number in self.mapped)

    def pack(self, value: object, name: str) -> Packet:
        """`value` for this worker, to which it must then be sent."""
        packer = Packer(protocol.LEAST_SHARED, self.tokens)
        packet = blame.pack(packer, value, name)
        self.tokens.update(packer.introduced)
        return packet

    def post(
        self,
        request: protocol.Request,
        purpose: object = None,
        loan: Bytes | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        retired = self._forget_dropped_buffers()
        number = None
        if loan is not None and isinstance(buffer := buffer_of(loan), FileBuffer):
            number = buffer.number
            descriptors = [] if number in self.mapped else [buffer.descriptor]
            self.mapped.add(number)
        self._sent += 1
        envelope = protocol.Envelope(self._sent, request, number, retired)
        self.process.connection.post(envelope, descriptors)
        if not isinstance(request, protocol.Unanswered):
            self.pending.append(SentRequest(self._sent, purpose, loan))

    def _forget_dropped_buffers(self) -> list[int]:
        if self._dropped == self._memory.dropped:
            return []
        self._dropped = self._memory.dropped
        gone = self.mapped - {buffer.number for buffer in self._memory.buffers()}
        self.mapped -= gone
        return list(gone)


class Costs:
    """What one stage's tasks have cost so far, which decides how many go in a request.

    Attributes:
        buffer_bytes: The most shared memory that a recent task has needed, but for one outlier.
    """

    def __init__(self) -> None:
        self.buffer_bytes = 0
        self._sizes: collections.deque[int] = collections.deque(maxlen=_SIZES_KEPT)
        self._seconds: float | None = None

    def tasks_per_request(self) -> int:
        return 1 if self._seconds is None else max(1, int(_REQUEST_SECONDS / self._seconds))

    def is_brief(self, tasks: int) -> bool:
        return self._seconds is not None and tasks * self._seconds < _MOST_QUEUED_SECONDS

    def learn_time(self, seconds: float, tasks: int) -> None:
        latest = seconds / tasks + 1e-9
        if self._seconds is None or latest < self._seconds / 4:  # Imports are over.
            self._seconds = latest
        self._seconds += _SMOOTHING * (latest - self._seconds)

    def learn_size(self, needed: int, tasks: int) -> None:
        self._sizes.append(math.ceil(needed / tasks))
        sizes = sorted(self._sizes)
        has_outlier = len(sizes) >= _SIZES_TO_JUDGE and sizes[-1] > 2 * sizes[-2]
        self.buffer_bytes = sizes[-2] if has_outlier else sizes[-1]


class WorkerSet:
    """Processes and their shared memory. One pass uses them at a time.

    Attributes:
        forks: Whether workers come from the template, until that is found not to be safe.
        late_imports: The modules that workers have imported for themselves.
    """

    def __init__(self) -> None:
        self.members: dict[int, WorkerProcess] = {}
        self.forks = CAN_FORK
        self.template: WorkerProcess | None = None
        self.late_imports: dict[str, None] = {}
        self.memory = FilePool()
        self.costs = Costs()
        self.arena = Arena()
        self.shipment: Shipment | None = None
        self.user_is_leaving: Callable[[], bool] = lambda: False
        self.in_use = threading.Lock()
        self.closed = False
        self._specs: dict[str, object] = {}  # Reloading a module gives it a new one.

    def spawn(self) -> WorkerProcess:
        return WorkerProcess(Process(), self.memory)

    def add(self, worker: int, member: WorkerProcess) -> None:
        member.worker = worker
        self.members[worker] = member

    def remove(self, worker: int) -> None:
        if member := self.members.pop(worker, None):
            member.process.close()

    def remove_template(self) -> None:
        if self.template is not None:
            self.template.process.close()
            self.template = None

    def remove_the_dead(self) -> None:
        for worker, member in list(self.members.items()):
            if not member.process.is_alive():
                self.remove(worker)

    def ship(self, work: object, on_module: Callable[[str], None], strict: bool) -> None:
        """Takes the copy of `work` that the workers start from: if `strict`, a faithful one."""
        self.shipment = None
        self._remove_all_if_reloaded()
        if self.members:  # Workers that last may still hold views of the old arena.
            self.arena.close()
            self.arena = Arena()
        # Not all installed modules: a look at each would cost every epoch milliseconds.
        self._specs.update({name: _spec_of(name) for name in modules.own_names()})
        self.shipment = self.arena.store(work, on_module, strict)
        self._specs.update({name: _spec_of(name) for name in self.shipment.modules})

    def _remove_all_if_reloaded(self) -> None:
        """They have imported a module that the program has since imported again."""
        if any(_spec_of(name) is not spec for name, spec in self._specs.items()):
            self._specs.clear()
            self._remove_all()

    def _remove_all(self) -> None:
        for worker in list(self.members):
            self.remove(worker)
        self.remove_template()

    def close(self) -> None:
        self.closed = True
        for member in filter(None, [*self.members.values(), self.template]):
            member.process.kill()
        if self.in_use.acquire(blocking=False):  # Or else exit has come in the middle of a pass.
            self._remove_all()
            self.memory.close()
            self.arena.close()


def _spec_of(module: str) -> object:
    return getattr(sys.modules.get(module), "__spec__", None)


class Died(Exception):
    """Its arguments are the process's id, what became of it, and what to add to that."""


class Overdue(Exception):
    """The pass was cancelled, and can wait no longer."""


class Starter:
    """Only the dispatcher's thread uses it.

    Attributes:
        awaited: The process that it is waiting for, if any.
    """

    def __init__(
        self, worker_set: WorkerSet, settings: Settings, is_overdue: Callable[[], bool]
    ) -> None:
        self.awaited: WorkerProcess | None = None
        self._set = worker_set
        self._settings = settings
        self._is_overdue = is_overdue
        self._prepared: WorkerProcess | None = None

    def warm_up(self, workers: Sequence[int]) -> None:
        """Starts the interpreters that will be needed, and waits for none."""
        worker_set = self._set
        missing = self._missing(workers)
        if worker_set.template is not None and not worker_set.template.process.is_alive():
            worker_set.remove_template()
        if not worker_set.forks:
            for worker in missing:
                worker_set.add(worker, worker_set.spawn())
        elif missing and worker_set.template is None:
            worker_set.template = worker_set.spawn()

    def import_ahead(self, module: str) -> None:
        """Has the template begin on a module that `start` will ask of it, and does not wait."""
        template = self._set.template
        if template is not None and module not in template.modules:
            template.modules.add(module)
            template.post(protocol.Import(self._settings, module))
            with contextlib.suppress(ConnectionError):  # `start` will find that it has died.
                template.process.connection.flush()

    def start(self, workers: Sequence[int]) -> None:
        """Adds those that are missing to the set, which must have a shipment."""
        worker_set = self._set
        self.warm_up(workers)
        missing = self._missing(workers)
        if not missing:
            return
        template = worker_set.template
        assert template is not None
        if self._prepare(template):
            for worker, member in zip(missing, self._fork_workers(template, len(missing))):
                worker_set.add(worker, member)
        else:
            worker_set.forks = False
            worker_set.add(missing[0], template)
            worker_set.template = None
            self.warm_up(workers)

    def describe_death(self, member: WorkerProcess) -> tuple[str, str]:
        """What became of a process whose socket has closed, and what to add to that."""
        process = member.process
        code = process.exit_code()
        if process.is_forked and self._set.template is not None:
            with contextlib.suppress(Died, Overdue):
                code = self._ask(self._set.template, protocol.AwaitExit(process.pid))
        return process.describe_death(code)

    def _missing(self, workers: Sequence[int]) -> list[int]:
        return [worker for worker in workers if worker not in self._set.members]

    def _prepare(self, template: WorkerProcess) -> bool:
        if template is self._prepared:
            return True
        assert self._set.shipment is not None
        # With workers alive, an import that made it unfit would leave nobody to report their end.
        late = [] if self._set.members else list(self._set.late_imports)
        request = protocol.Prepare(self._settings, self._set.shipment.modules, late)
        obstacle = self._ask(template, request)
        self._prepared = template
        return _can_fork(obstacle, "imports your modules itself, since importing them")

    def _fork_workers(self, template: WorkerProcess, count: int) -> list[WorkerProcess]:
        with contextlib.ExitStack() as on_failure:

            def fork(source: WorkerProcess) -> WorkerProcess:
                process = Process(partial(self._ask, source, protocol.Fork()))
                on_failure.callback(process.close)
                member = WorkerProcess(process, self._set.memory)
                member.has_copy = source.has_copy
                return member

            first = fork(template)
            if count > 1 and self._load(first):
                members = [fork(first) for _ in range(count)]
                first.process.close()  # The template is now the parent of them all.
            else:
                members = [first, *(fork(template) for _ in range(count - 1))]
            on_failure.pop_all()
        return members

    def _load(self, member: WorkerProcess) -> bool:
        """Whether it can then be forked."""
        assert self._set.shipment is not None
        request = protocol.Load(self._set.shipment)
        obstacle = self._ask(member, request, [self._set.arena.descriptor])
        member.has_copy = True
        return _can_fork(obstacle, "unpickles your objects itself, since that")

    def _ask(
        self, member: WorkerProcess, request: protocol.Request, descriptors: Sequence[int] = ()
    ) -> Any:
        member.post(request, descriptors=descriptors)
        self.awaited = member
        try:
            reply = self._await_reply(member)
        except BaseException as error:
            death = self.describe_death(member) if isinstance(error, EOFError) else None
            if member is self._set.template:  # Its reply could be taken for a later request's.
                self._set.remove_template()
            if death:
                raise Died(member.process.pid, *death) from None
            raise
        finally:
            self.awaited = None
        member.pending.clear()
        if reply.error is not None:
            raise pickling.unpack(reply.error)
        if member is not self._set.template:
            self._set.late_imports.update(dict.fromkeys(reply.imported))
        return reply.answer

    def _await_reply(self, member: WorkerProcess) -> protocol.Reply:
        connection = member.process.connection
        poll = select.poll()
        while not self._is_overdue():
            is_sent = True
            with contextlib.suppress(ConnectionError):  # Reading will find that it has died.
                is_sent = connection.flush()
            poll.register(connection.socket, select.POLLIN | (0 if is_sent else select.POLLOUT))
            poll.poll(_LOOK_MILLISECONDS)
            if received := connection.receive():
                if isinstance(received.message, protocol.Reply):
                    return received.message
                logs.handle(received.message)
        raise Overdue


def _can_fork(obstacle: str, otherwise: str) -> bool:
    # Not `logging.info`, which gives the root logger a handler even if it has nothing to show.
    if obstacle:
        logging.get_absl_logger().info(f"prefetch: Each worker process {otherwise} has {obstacle}.")
    return not obstacle
