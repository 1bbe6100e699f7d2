"""One thread that drives all the worker processes of one pass."""

import collections
import contextlib
import errno
import selectors
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from prefetch._processes.parent import launch
from prefetch._processes.parent.schedule import Scheduler
from prefetch._processes.parent.worker_set import Died, Overdue, Starter, WorkerProcess, WorkerSet
from prefetch._processes.wire import logs, pickling, protocol
from prefetch._processes.wire.protocol import Reply, Status
from prefetch._runtime.threads import Waiting
from prefetch._workers.options import Pass, Processes, Workers
from prefetch._workers.tasks import Future

# A cancelled worker has this long to finish its record. Then it is killed.
_GRACE_SECONDS = 1.0
_MOST_STACKS = 4
_DESCRIPTORS_EACH = 5  # Its socket, its status, its lifeline, and two buffers.

Lease = Callable[[Callable[[], bool]], contextlib.AbstractContextManager[WorkerSet]]


class Dispatcher(Workers):
    """Other threads may call the public methods and `_wake`. The rest run on its own thread.

    A batch makes it look only at the worker whose turn it is, so more workers cost it nothing.
    """

    def __init__(self, this_pass: Pass, pool: Processes, lease: Lease) -> None:
        super().__init__(this_pass)
        self._pass = this_pass
        self._pool = pool
        self._lease = lease
        self._is_ready = False  # Whether every worker has started.
        self._submitted: collections.deque[Future] = collections.deque()
        self._members: dict[int, WorkerProcess] = {}
        self._starting: set[int] = set()  # Those that have not answered `Begin`.
        self._changed: dict[int, WorkerProcess] = {}
        self._poller = _Poller()
        self._starter: Starter | None = None
        self._messages = 0
        self._deadline: float | None = None
        self._cancelled = False
        self._scope.on_cancel(self._wake)

    def start(self) -> None:
        stacks = partial(_stacks, weakref.ref(self))
        self._scope.context.threads.spawn(f"{self._name} processes", self._drive, stacks)
        while not self._is_ready:
            self.wait(self._started)

    def submit(self, task: Any) -> Future:
        future = Future(task, self.finished.ring)
        self._submitted.append(future)
        self._poller.wake_if_asked()
        return future

    def busy_processes(self) -> list[launch.Process]:
        members = [self._starter and self._starter.awaited, *self._members.copy().values()]
        return [member.process for member in members if member and member.pending]

    def _wake(self) -> None:
        self._cancelled = True
        self._poller.wake()
        super()._wake()

    def _drive(self) -> None:
        try:
            with self._lease(lambda: self._cancelled) as self._worker_set, self._poller.opened():
                with contextlib.suppress(Overdue):
                    self._run()
        except BaseException as error:
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                error.add_note(
                    f"{self._count} worker processes take about {_DESCRIPTORS_EACH * self._count} "
                    "file descriptors. Raise the limit with `ulimit -n`, or use fewer workers."
                )
            self._fail(error)

    def _run(self) -> None:
        """Returns once cancelled. Raises what makes the whole pass fail."""
        self._schedule = Scheduler(self._pass, self._worker_set)
        try:
            if not self._cancelled:
                self._start()
            while not self._cancelled:
                self._poller.ask_for_wakeup()
                self._send()
                self._listen(None)
        finally:
            self._wind_down()

    def _start(self) -> None:
        worker_set, options = self._worker_set, self._options
        workers = range(self._count)
        settings = launch.current_settings()
        self._starter = Starter(worker_set, settings, self._is_overdue)
        worker_set.remove_the_dead()
        self._starter.warm_up(workers)  # While the work is pickled.
        keeps_copies = self._pool.persistent and not self._pool.is_default
        dataset_epoch = options.dataset_epoch() if options.dataset_epoch and keeps_copies else None
        self._begin = protocol.Begin(None, settings, 0, self._count, options.key, dataset_epoch)
        if worker_set.shipment is None or not keeps_copies:
            worker_set.ship(self._work, self._starter.import_ahead, strict=self._pool.is_default)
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
                what = f"A worker process (pid {pid}) of {self._scope.meter.name} {cause}"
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
        self._pool.tokens = worker_set.shipment.tokens
        member.tokens = set(self._pool.tokens)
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
        if self._messages != len(self._pool.messages):
            self._messages = len(self._pool.messages)
            self._changed.update(self._members)
        while self._changed:
            self._attend_to(self._changed.popitem()[1])
        for requests in (0, 1):  # Idle workers first.
            for member in self._members.values():
                if not self._schedule.has_work():
                    return
                if len(member.pending) == requests and self._schedule.assign(member):
                    self._poller.flush(member)

    def _attend_to(self, member: WorkerProcess) -> None:
        """Sends what is for this worker alone."""
        if member.worker not in self._starting:
            for message in self._pool.messages[member.messages :]:
                member.messages += 1
                member.post(protocol.Notify(message), protocol.Notify)
            while self._schedule.has_work_for(member.worker):
                if not self._schedule.assign(member):
                    break
        self._poller.flush(member)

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
            self._schedule.settle(pending, reply)
        elif reply.error is not None:
            raise pickling.unpack(reply.error)
        elif not self._starting:
            self._is_ready = True
            self._started.ring()

    def _on_death(self, member: WorkerProcess) -> None:
        if self._cancelled or self._worker_set.closed:
            self._cancelled = True
            self._dismiss(member)
            return
        assert self._starter is not None
        cause, advice = self._starter.describe_death(member)
        name = self._scope.meter.name
        what = f"Worker process {member.worker} (pid {member.process.pid}) of {name} {cause}"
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
        self._worker_set.remove(member.worker)

    def _seconds_left(self) -> float:
        """Of the grace, which begins when this is first asked."""
        self._deadline = self._deadline or time.monotonic() + _GRACE_SECONDS
        return self._deadline - time.monotonic()

    def _is_overdue(self) -> bool:
        return self._cancelled and self._seconds_left() <= 0

    def _is_done(self, member: WorkerProcess) -> bool:
        """One that is to exit is done only when it has."""
        exits = member.process.is_forked and not self._pool.persistent
        return not (member.pending or member.blocked or exits)

    def _wind_down(self) -> None:
        """Leaves each worker idle, or else dead."""
        self._cancelled = True
        for member in self._members.values():
            member.process.status.numbers[Status.CANCELLED] = True
            member.post(protocol.End(self._pool.persistent))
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
        self._members.clear()
        self._changed.clear()
        self._submitted.clear()
        self._starter = None
        del self._schedule  # With the tasks that it holds.
        self._worker_set.memory.trim(self._look_ahead.size + self._count)


class _Poller:
    """Waits on all the workers' sockets at once. Any thread may wake it."""

    def __init__(self) -> None:
        self._wants_wakeup = False
        self._write_end: socket.socket | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with selectors.DefaultSelector() as self._selector:
            self._read_end, write_end = socket.socketpair()
            weakref.finalize(self, write_end.close)  # Not before: another thread may be sending.
            with self._read_end:
                write_end.setblocking(False)
                self._write_end = write_end
                self._selector.register(self._read_end, selectors.EVENT_READ)
                yield

    def ask_for_wakeup(self) -> None:
        """Call this before looking for tasks, so that one which comes too late wakes it."""
        self._wants_wakeup = True

    def wake_if_asked(self) -> None:
        if self._wants_wakeup:
            self.wake()

    def wake(self) -> None:
        self._wants_wakeup = False
        if self._write_end is not None:
            with contextlib.suppress(OSError):
                self._write_end.send(b"!")

    def connect(self, member: WorkerProcess) -> None:
        self._selector.register(member.process.connection.socket, selectors.EVENT_READ, member)

    def disconnect(self, member: WorkerProcess) -> None:
        self._selector.unregister(member.process.connection.socket)

    def flush(self, member: WorkerProcess) -> None:
        """Sends what it can. If some is left, `wait` returns once the socket has room."""
        connection = member.process.connection
        try:
            blocked = not connection.flush()
        except ConnectionError:  # Reading will find that it has died.
            blocked = False
        if blocked != member.blocked:
            member.blocked = blocked
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if blocked else 0)
            self._selector.modify(connection.socket, events, member)

    def wait(self, seconds: float | None, is_any_busy: bool) -> list[WorkerProcess]:
        """The workers whose sockets are ready."""
        # While a worker is busy, this thread stands for it in the report of a timeout.
        with contextlib.nullcontext() if is_any_busy else Waiting("work"):
            events = self._selector.select(seconds)
        self._wants_wakeup = False
        members = [key.data for key, _ in events if key.fileobj is not self._read_end]
        if len(members) < len(events):
            self._read_end.recv(4096)
        return members


def _stacks(reference: "weakref.ref[Dispatcher]") -> str:
    """Where the busy workers are. A thread's record must not keep the dataset or them alive."""
    dispatcher = reference()
    busy = [] if dispatcher is None else dispatcher.busy_processes()
    return "".join(f"\nWorker process {x.pid} is at:\n{x.stack()}" for x in busy[:_MOST_STACKS])
