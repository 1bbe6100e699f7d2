"""One thread that drives all the worker processes of one pass."""

import collections
import contextlib
import selectors
import socket
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from absl import logging

from prefetch._memory.shared_files import IDLE, JOINING, Status
from prefetch._processes import launch, pickling, protocol
from prefetch._processes.protocol import Reply
from prefetch._processes.schedule import Scheduler, Ticket
from prefetch._processes.worker_set import WorkerProcess, WorkerSet
from prefetch._runtime.wakeup import Awaited, Waiting
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.tasks import PassOptions, Work

# A cancelled worker has this long to finish its record. Then it is killed.
_GRACE_SECONDS = 1.0
_MOST_STACKS = 4


class Setup(NamedTuple):
    """One pass of one stage."""

    name: str
    workers: int
    pass_options: PassOptions
    look_ahead: LookAhead
    persistent: bool
    messages: list[pickling.Packet]


class Dispatcher:
    """`run` is the thread's. Any other may call the rest.

    Attributes:
        ready: Whether every worker has started. `on_ready` is called then.
    """

    def __init__(self, work: Work, setup: Setup, on_ready: Callable[[], None]) -> None:
        self.ready = False
        self._work = work
        self._setup = setup
        self._on_ready = on_ready
        self._schedule = Scheduler(work, setup.workers, setup.pass_options, setup.look_ahead)
        self._submitted: collections.deque[Ticket] = collections.deque()
        self._members: dict[int, WorkerProcess] = {}
        self._starting: set[int] = set()
        self._idle_deaths = 0
        self._joins_tried_again: set[str] = set()
        self._cancelled = False
        self._asleep = False
        self._alarm: socket.socket | None = None

    def submit(self, ticket: Ticket) -> None:
        self._submitted.append(ticket)
        if self._asleep:
            self._wake()

    def cancel(self) -> None:
        self._cancelled = True
        self._wake()

    def is_cancelled(self) -> bool:
        return self._cancelled

    def stacks(self) -> str:
        """Where the busy workers are."""
        busy = [member.process for member in self._members.copy().values() if member.pending]
        return "".join(
            f"\nWorker process {process.pid} is at:\n{process.stack()}"
            for process in busy[:_MOST_STACKS]
        )

    def run(self, worker_set: WorkerSet) -> None:
        """Returns once cancelled. Raises what makes the whole pass fail."""
        self._worker_set = worker_set
        with contextlib.ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._bell, alarm = socket.socketpair()
            stack.enter_context(self._bell)
            weakref.finalize(self, alarm.close)  # Not before: another thread may be sending.
            alarm.setblocking(False)
            self._alarm = alarm
            self._selector.register(self._bell, selectors.EVENT_READ)
            stack.callback(self._wind_down)
            self._start()
            while not self._cancelled:
                # Set first, so that a task which comes too late for this turn rings the bell.
                self._asleep = True
                self._send()
                self._listen(None)

    def _wake(self) -> None:
        self._asleep = False
        if self._alarm is not None:
            with contextlib.suppress(OSError):
                self._alarm.send(b"!")

    def _start(self) -> None:
        if self._cancelled:
            return
        worker_set = self._worker_set
        # They start up while the work is pickled.
        members = [worker_set.member(worker) for worker in range(self._setup.workers)]
        pass_options = self._setup.pass_options
        dataset_epoch = (
            pass_options.dataset_epoch()
            if pass_options.dataset_epoch and self._setup.persistent
            else None
        )
        self._begin = protocol.Begin(
            None, launch.context(), 0, len(members), pass_options.key, dataset_epoch
        )
        if worker_set.shipment is None or not self._setup.persistent:
            worker_set.ship(self._work)
        for member in members:
            self._enlist(member)

    def _enlist(self, member: WorkerProcess) -> None:
        worker_set = self._worker_set
        self._members[member.worker] = member
        self._starting.add(member.worker)
        self._selector.register(member.process.connection.socket, selectors.EVENT_READ, member)
        member.process.status.numbers[Status.CANCELLED] = False
        begin = self._begin._replace(worker=member.worker)
        assert worker_set.shipment is not None
        member.tokens = set(worker_set.shipment.tokens)
        if member.has_copy and self._setup.persistent:
            member.post(begin, begin)
            return
        member.has_copy = False
        member.messages = 0
        begin = begin._replace(shipment=worker_set.shipment)
        member.post(begin, begin, descriptor=worker_set.arena.descriptor)

    def _send(self) -> None:
        # Before the messages are looked at, or a task could overtake one that was sent before it.
        while self._submitted:
            self._schedule.add(self._submitted.popleft())
        members = list(self._members.values())
        for member in members:
            if member.worker not in self._starting:
                for message in self._setup.messages[member.messages :]:
                    member.messages += 1
                    member.post(protocol.Notify(message), protocol.Notify)
        if self.ready:
            for depth in (0, 1):  # Idle workers first.
                for member in members:
                    if len(member.pending) == depth and member.worker not in self._starting:
                        self._schedule.assign(self._worker_set, member)
                        self._flush(member)
        for member in members:
            self._flush(member)

    def _flush(self, member: WorkerProcess) -> None:
        connection = member.process.connection
        try:
            blocked = not connection.flush()
        except ConnectionError:  # Reading will find that it has died.
            blocked = False
        if blocked != member.blocked:
            member.blocked = blocked
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if blocked else 0)
            self._selector.modify(connection.socket, events, member)

    def _listen(self, seconds: float | None) -> None:
        # While a worker is busy, this thread stands for it in the report of a timeout.
        busy = any(member.pending for member in self._members.values())
        with contextlib.nullcontext() if busy else Waiting(Awaited.WORK):
            events = self._selector.select(seconds)
        self._asleep = False
        for key, _ in events:
            if key.fileobj is self._bell:
                self._bell.recv(4096)
                continue
            try:
                received = key.data.process.connection.receive()
            except EOFError:
                self._on_death(key.data)
                continue
            if received is not None:
                self._on_reply(key.data, received.message)

    def _on_reply(self, member: WorkerProcess, reply: Reply) -> None:
        pending = member.pending.popleft()
        is_begin = isinstance(pending.purpose, protocol.Begin)
        if is_begin:
            member.has_copy = reply.error is None
            self._starting.discard(member.worker)
        if self._cancelled:
            return
        if not is_begin and pending.purpose is not protocol.Notify:
            self._schedule.settle(self._worker_set, pending, reply)
        elif reply.error is not None:
            raise pickling.unpack(reply.error)
        elif not self._starting and not self.ready:
            self.ready = True
            self._on_ready()

    def _on_death(self, member: WorkerProcess) -> None:
        process = member.process
        who = f"Worker process {member.worker} (pid {process.pid}) of {self._setup.name}"
        what = f"{who} {process.cause_of_death()}"
        advice = process.last_words()
        _, request, position, part = process.status.numbers[:4]
        self._dismiss(member)
        if self._cancelled or self._worker_set.closed:
            self._cancelled = True
            return
        if member.worker in self._starting:
            raise RuntimeError(f"{what} as it started.{advice}")
        if not self._work.replaceable:
            where = self._schedule.whereabouts(member, request, position, part)
            raise RuntimeError(f"{what} on {where or 'no record'}.{advice}")
        if part == JOINING and self._idle_deaths < self._setup.pass_options.max_errors:
            # No record is to blame, and it may have been killed from outside. So it is tried again.
            where = self._schedule.whereabouts(member, request, position, part)
            if where not in self._joins_tried_again:
                self._joins_tried_again.add(where)
                part = IDLE
        if part == IDLE:
            self._idle_deaths += 1
            if self._idle_deaths > self._setup.pass_options.max_errors:
                raise RuntimeError(f"{what} between two records.{advice}")
            logging.warning("prefetch: %s outside any record, and has been replaced.", what)
        self._schedule.recover(member, request, position, part, (what, advice))
        self._enlist(self._worker_set.member(member.worker))

    def _dismiss(self, member: WorkerProcess) -> None:
        self._selector.unregister(member.process.connection.socket)
        del self._members[member.worker]
        self._worker_set.remove(member.worker)

    def _wind_down(self) -> None:
        """Leaves each worker idle, or else dead."""
        self._cancelled = True
        for member in self._members.values():
            member.process.status.numbers[Status.CANCELLED] = True
            member.post(protocol.End(self._setup.persistent))
        deadline = time.monotonic() + _GRACE_SECONDS
        while True:
            for member in self._members.values():
                self._flush(member)
            busy = [member for member in self._members.values() if member.pending or member.blocked]
            left = deadline - time.monotonic()
            if not busy or left <= 0:
                break
            self._listen(left)
        for member in busy:
            member.process.kill()
        for member in busy:
            self._dismiss(member)
        self._members.clear()
        self._submitted.clear()
        self._schedule.clear()
        self._worker_set.memory.trim(self._setup.look_ahead.size + self._setup.workers)
