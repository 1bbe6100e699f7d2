"""One thread that drives all the worker processes of one pass."""

import collections
import contextlib
import errno
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from prefetch._processes.parent import launch
from prefetch._processes.parent.poller import Poller
from prefetch._processes.parent.schedule import Scheduler
from prefetch._processes.parent.starting import Died, Overdue, Starter
from prefetch._processes.parent.worker_set import WorkerProcess, WorkerSet
from prefetch._processes.wire import logs, pickling, protocol
from prefetch._processes.wire.protocol import Reply
from prefetch._processes.wire.status import Status
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.tasks import Future, PassOptions, Work

# A cancelled worker has this long to finish its record. Then it is killed.
_GRACE_SECONDS = 1.0
_MOST_STACKS = 4
_DESCRIPTORS_EACH = 5  # Its socket, its status, its lifeline, and two buffers.


class Setup(NamedTuple):
    """One pass of one stage.

    Attributes:
        persistent: Whether the processes outlast the pass,
        keeps_copies: and whether their copies of the work do.
        strict: Whether to raise `Unsendable` for what a copy would not serve for.
    """

    name: str
    workers: int
    pass_options: PassOptions
    look_ahead: LookAhead
    persistent: bool
    keeps_copies: bool
    strict: bool
    messages: list[pickling.Packet]


class Dispatcher:
    """`run` is the thread's. Any other may call the rest.

    Its loop looks only at workers whose state has changed, so more workers cost it nothing.

    Attributes:
        ready: Whether every worker has started. `on_ready` is called then.
    """

    def __init__(
        self, work: Work, setup: Setup, on_ready: Callable[[], None], on_result: Callable[[], None]
    ) -> None:
        self.ready = False
        self._work = work
        self._setup = setup
        self._on_ready = on_ready
        self._schedule = Scheduler(
            work, setup.workers, setup.pass_options, setup.look_ahead, on_result
        )
        self._submitted: collections.deque[Future] = collections.deque()
        self._members: dict[int, WorkerProcess] = {}
        self._starting: set[int] = set()  # Those that have not answered `Begin`.
        self._changed: dict[int, WorkerProcess] = {}
        # Those with no request, and those with one, that may be given another.
        self._available: tuple[dict[int, WorkerProcess], ...] = ({}, {})
        self._poller = Poller()
        self._starter: Starter | None = None
        self._messages = 0
        self._deadline: float | None = None
        self._cancelled = False

    def submit(self, future: Future) -> None:
        self._submitted.append(future)
        self._poller.wake_if_asked()

    def cancel(self) -> None:
        self._cancelled = True
        self._poller.wake()

    def is_cancelled(self) -> bool:
        return self._cancelled

    def stacks(self) -> str:
        """Where the busy workers are."""
        members = [self._starter and self._starter.awaited, *self._members.copy().values()]
        busy = [member.process for member in members if member and member.pending]
        return "".join(
            f"\nWorker process {process.pid} is at:\n{process.stack()}"
            for process in busy[:_MOST_STACKS]
        )

    def run(self, worker_set: WorkerSet) -> None:
        """Returns once cancelled. Raises what makes the whole pass fail."""
        self._worker_set = worker_set
        try:
            with contextlib.suppress(Overdue):
                self._run()
        except OSError as error:
            if error.errno == errno.EMFILE:
                workers = self._setup.workers
                error.add_note(
                    f"{workers} worker processes take about {_DESCRIPTORS_EACH * workers} file "
                    "descriptors. Raise the limit with `ulimit -n`, or use fewer workers."
                )
            raise

    def _run(self) -> None:
        with self._poller.opened():
            try:
                self._start()
                while not self._cancelled:
                    self._poller.ask_for_wakeup()
                    self._send()
                    self._listen(None)
            finally:
                self._wind_down()

    def _start(self) -> None:
        if self._cancelled:
            return
        worker_set = self._worker_set
        workers = range(self._setup.workers)
        settings = launch.current_settings()
        self._starter = Starter(worker_set, settings, self._is_overdue)
        worker_set.remove_the_dead()
        self._starter.warm_up(workers)  # While the work is pickled.
        pass_options = self._setup.pass_options
        dataset_epoch = (
            pass_options.dataset_epoch()
            if pass_options.dataset_epoch and self._setup.keeps_copies
            else None
        )
        self._begin = protocol.Begin(
            None, settings, 0, len(workers), pass_options.key, dataset_epoch
        )
        if worker_set.shipment is None or not self._setup.keeps_copies:
            worker_set.ship(self._work, self._starter.import_ahead, self._setup.strict)
            for member in worker_set.members.values():
                member.has_copy = False
        self._enlist(workers)

    def _enlist(self, workers: Sequence[int]) -> None:
        assert self._starter is not None
        while not self._cancelled and not self._worker_set.closed:
            try:
                self._starter.start(workers)
            except Died as death:
                pid, cause, advice = death.args
                what = f"A worker process (pid {pid}) of {self._setup.name} {cause}"
                self._schedule.excuse_death(what, "as it started", advice)
            else:
                for worker in workers:
                    self._post_begin(self._worker_set.members[worker])
                return
        self._cancelled = True

    def _post_begin(self, member: WorkerProcess) -> None:
        worker_set = self._worker_set
        self._poller.connect(member)
        self._members[member.worker] = self._changed[member.worker] = member
        self._starting.add(member.worker)
        member.process.status.numbers[Status.CANCELLED] = False
        begin = self._begin._replace(worker=member.worker)
        assert worker_set.shipment is not None
        member.tokens = set(worker_set.shipment.tokens)
        if member.has_copy:
            member.post(begin, begin)
            return
        member.messages = 0
        begin = begin._replace(shipment=worker_set.shipment)
        member.post(begin, begin, descriptors=[worker_set.arena.descriptor])

    def _send(self) -> None:
        # Before the messages are looked at, or a task could overtake one that was sent before it.
        while self._submitted:
            worker = self._schedule.add(self._submitted.popleft())
            if worker is not None:
                self._changed[worker] = self._members[worker]
        if self._messages != len(self._setup.messages):
            self._messages = len(self._setup.messages)
            self._changed.update(self._members)
        while self._changed:
            self._attend_to(self._changed.popitem()[1])
        for available in self._available:  # Idle workers first.
            while available and self._schedule.has_work():
                member = available.pop(next(iter(available)))
                if self._schedule.assign(self._worker_set, member) or not member.pending:
                    self._attend_to(member)

    def _attend_to(self, member: WorkerProcess) -> None:
        """Sends what is for this worker alone."""
        if member.worker not in self._starting:
            for message in self._setup.messages[member.messages :]:
                member.messages += 1
                member.post(protocol.Notify(message), protocol.Notify)
            while self._schedule.has_work_for(member.worker):
                if not self._schedule.assign(self._worker_set, member):
                    break
            self._mark_unavailable(member)
            if len(member.pending) < len(self._available):
                self._available[len(member.pending)][member.worker] = member
        self._poller.flush(member)

    def _mark_unavailable(self, member: WorkerProcess) -> None:
        for available in self._available:
            available.pop(member.worker, None)

    def _listen(self, seconds: float | None) -> None:
        is_any_busy = any(member.pending for member in self._members.values())
        for member in self._poller.wait(seconds, is_any_busy):
            self._changed[member.worker] = member
            try:
                received = member.process.connection.receive()
            except EOFError:
                self._on_death(member)
                continue
            if received is None:
                continue
            if isinstance(received.message, Reply):
                self._on_reply(member, received.message)
            else:
                logs.handle(received.message)

    def _on_reply(self, member: WorkerProcess, reply: Reply) -> None:
        pending = member.pending.popleft()
        is_begin = isinstance(pending.purpose, protocol.Begin)
        if is_begin:
            member.has_copy = reply.error is None
            self._starting.discard(member.worker)
        if reply.imported:
            self._worker_set.late_imports.update(dict.fromkeys(reply.imported))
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
        if self._cancelled or self._worker_set.closed:
            self._cancelled = True
            self._dismiss(member)
            return
        assert self._starter is not None
        process = member.process
        cause, advice = self._starter.describe_death(member)
        what = f"Worker process {member.worker} (pid {process.pid}) of {self._setup.name} {cause}"
        self._dismiss(member)
        if member.worker in self._starting:
            self._schedule.excuse_death(what, "as it started", advice)
        else:
            self._schedule.recover(member, what, advice)
        self._enlist([member.worker])

    def _dismiss(self, member: WorkerProcess) -> None:
        self._poller.disconnect(member)
        del self._members[member.worker]
        self._changed.pop(member.worker, None)
        self._mark_unavailable(member)
        self._worker_set.remove(member.worker)

    def _seconds_left(self) -> float:
        """Of the grace, which begins when this is first asked."""
        self._deadline = self._deadline or time.monotonic() + _GRACE_SECONDS
        return self._deadline - time.monotonic()

    def _is_overdue(self) -> bool:
        return self._cancelled and self._seconds_left() <= 0

    def _is_done(self, member: WorkerProcess) -> bool:
        """One that is to exit is done only when it has."""
        exits = member.process.is_forked and not self._setup.persistent
        return not (member.pending or member.blocked or exits)

    def _wind_down(self) -> None:
        """Leaves each worker idle, or else dead."""
        self._cancelled = True
        for member in self._members.values():
            member.process.status.numbers[Status.CANCELLED] = True
            member.post(protocol.End(self._setup.persistent))
        self._changed.update(self._members)
        try:
            while True:
                while self._changed:
                    self._poller.flush(self._changed.popitem()[1])
                is_done = all(map(self._is_done, self._members.values()))
                if is_done or (left := self._seconds_left()) <= 0:
                    break
                self._listen(left)
        finally:
            self._let_go()

    def _let_go(self) -> None:
        late = [member for member in self._members.values() if not self._is_done(member)]
        for member in late:
            member.process.kill()
        for member in late:
            self._dismiss(member)
        for members in (self._members, self._changed, *self._available):
            members.clear()
        self._starter = None
        self._submitted.clear()
        self._schedule.clear()
        self._worker_set.memory.trim(self._setup.look_ahead.size + self._setup.workers)
