"""Turns tasks into requests, and replies and crashes into outcomes. It does no waiting."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from prefetch._memory.shared_files import IDLE, JOINING
from prefetch._processes import pickling, protocol
from prefetch._processes.pickling import Packet
from prefetch._processes.protocol import Reply
from prefetch._processes.worker_set import Loan, Pending, WorkerProcess, WorkerSet
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.tasks import Failure, PassOptions, Task, Work

# A task that carries more than this, as examples do, costs too much to send to several workers.
_MOST_SHARED_DATA = 2**16
_MOST_TASKS = 32
_MOST_REQUEST_BYTES = 2**24  # For the results of several tasks.

# Beyond the read-ahead, batches may lie in this many buffers: enough for a device stage. Once the
# caller keeps more, the next ones are copied out, since each buffer takes a file descriptor.
_SPARE_BUFFERS = 12


@dataclasses.dataclass(eq=False)
class Ticket:
    """A task on its way. `deliver` takes its outcome, its time, and its time on a core."""

    task: Task
    deliver: Callable[[object, float, float], None]
    first: bool = False
    may_share: bool = True
    done: bool = False
    crashes: dict[int, BaseException] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    cpu: float = 0.0

    def finish(self, outcome: object) -> None:
        if not self.done:
            self.done = True
            self.deliver(outcome, self.seconds, self.cpu)


@dataclasses.dataclass(eq=False)
class SharedTask:
    """A task that several workers share. After any trouble it is abandoned, and done by one."""

    ticket: Ticket
    rows: protocol.RowLayout
    loan: Loan | None
    results: dict[int, Packet] = dataclasses.field(default_factory=dict)
    abandoned: bool = False


@dataclasses.dataclass(eq=False)
class TaskShare:
    """Some parts of a shared task, or with none its join."""

    sharing: SharedTask
    parts: range | None


def ticket_at(member: WorkerProcess, request: int, position: int, part: int) -> Ticket | None:
    if part == IDLE:  # Then `position` may be left from an earlier request.
        return None
    for pending in member.pending:
        if pending.number == request and isinstance(pending.purpose, TaskShare):
            return pending.purpose.sharing.ticket
        if pending.number == request and isinstance(pending.purpose, list):
            tickets: list[Ticket] = pending.purpose
            return tickets[position]
    return None


class Scheduler:
    """Only the dispatcher's thread uses it."""

    def __init__(
        self, work: Work, workers: int, pass_options: PassOptions, look_ahead: LookAhead
    ) -> None:
        self._work = work
        self._workers = workers
        self._look_ahead = look_ahead
        self._most_buffers = look_ahead.size + _SPARE_BUFFERS
        self._single_items = pass_options.single_items
        self._max_errors = pass_options.max_errors
        self._waiting: collections.deque[Ticket] = collections.deque()
        self._addressed = [collections.deque[Ticket]() for _ in range(workers)]
        self._shares: collections.deque[TaskShare] = collections.deque()

    def add(self, ticket: Ticket) -> None:
        self._queue_of(ticket).append(ticket)

    def has_work(self) -> bool:
        """Whether there is any that any worker could do."""
        return bool(self._waiting or self._shares)

    def has_work_for(self, worker: int) -> bool:
        return bool(self._addressed[worker])

    def assign(self, worker_set: WorkerSet, member: WorkerProcess) -> bool:
        """Posts a request to `member`, if there is one that it should have now, and says so."""
        before = len(member.pending)
        if before and not self._may_queue(worker_set, member):
            return False
        queue = self._addressed[member.worker] or self._waiting
        if queue and self._work.shareable and not self._shares:
            self._share_out(worker_set, member, queue)
        while self._shares:
            share = self._shares.popleft()
            if not share.sharing.abandoned:
                self._post_share(member, share)
                return True
        if queue:
            self._post_whole(worker_set, member, queue)
        return len(member.pending) > before

    def settle(self, worker_set: WorkerSet, pending: Pending, reply: Reply) -> None:
        purpose = pending.purpose
        if isinstance(purpose, TaskShare):
            self._settle_share(worker_set, purpose, reply)
        elif reply.error is not None:
            raise pickling.unpack(reply.error)
        else:
            worker_set.costs.learn_time(reply.seconds, sum(ticket.task.parts for ticket in purpose))
            self._deliver(worker_set, purpose, reply, pending.loan)

    def whereabouts(self, member: WorkerProcess, request: int, position: int, part: int) -> str:
        """What a dead worker's status says that it was doing, or "" if nothing."""
        ticket = ticket_at(member, request, position, part)
        if ticket is None:
            return ""
        return self._work.describe(ticket.task.data, None if part == JOINING else part)

    def recover(
        self,
        member: WorkerProcess,
        request: int,
        position: int,
        part: int,
        crash_message: tuple[str, str],
    ) -> None:
        """Puts a dead worker's tasks back, less the part that it died on."""
        ticket = ticket_at(member, request, position, part)
        if ticket is not None:
            what, advice = crash_message
            where = self.whereabouts(member, request, position, part)
            self._note_crash(ticket, part, RuntimeError(f"{what} on {where}.{advice}"))
        for pending in reversed(member.pending):
            if isinstance(pending.purpose, TaskShare):
                self._abandon(pending.purpose.sharing)
            elif isinstance(pending.purpose, list):
                self._waiting.extendleft(reversed(pending.purpose))

    def clear(self) -> None:
        self._shares.clear()
        for queue in (self._waiting, *self._addressed):
            queue.clear()

    def _note_crash(self, ticket: Ticket, part: int, error: BaseException) -> None:
        if part in ticket.crashes:  # Two workers had been given it before the first one died.
            return
        if part == JOINING or len(ticket.crashes) == self._max_errors:
            ticket.finish(Failure(error))
        elif finer := self._work.split(ticket.task.data):
            ticket.task = finer
        else:
            ticket.crashes[part] = error

    def _queue_of(self, ticket: Ticket) -> collections.deque[Ticket]:
        worker = ticket.task.worker
        return self._waiting if worker is None else self._addressed[worker]

    def _may_queue(self, worker_set: WorkerSet, member: WorkerProcess) -> bool:
        """Whether a busy worker should get its next request now, to save it a wait."""
        if len(member.pending) > 1:
            return False
        purpose = member.pending[0].purpose
        if isinstance(purpose, TaskShare):
            if self._shares and self._shares[0].sharing is purpose.sharing:
                return False  # With two shares of one task, it would leave another worker idle.
            # The last worker to finish its share of the first task must be free to join it.
            parts = len(purpose.parts or ())
            return not purpose.sharing.ticket.first and worker_set.costs.is_brief(parts)
        if not isinstance(purpose, list):
            return False
        return worker_set.costs.is_brief(sum(ticket.task.parts for ticket in purpose))

    def _share_out(
        self, worker_set: WorkerSet, member: WorkerProcess, queue: collections.deque[Ticket]
    ) -> None:
        ticket = queue[0]
        parts = ticket.task.parts
        count = worker_set.costs.shares(parts, self._workers, ticket.first)
        if count < 2 or not ticket.may_share or ticket.done or not _is_light(ticket.task):
            return
        queue.popleft()
        rows = protocol.RowLayout(worker_set.costs.row_sizes, parts)
        size = max(worker_set.costs.buffer_bytes, rows.end())
        sharing = SharedTask(ticket, rows, member.borrow(size))
        for i in range(count):
            some = range(i * parts // count, (i + 1) * parts // count)
            self._shares.append(TaskShare(sharing, some))

    def _post_share(self, member: WorkerProcess, share: TaskShare) -> None:
        sharing = share.sharing
        task = sharing.ticket.task
        data = member.pack(task.data, "item")
        request: protocol.Request
        if share.parts is None:
            results = [sharing.results[part] for part in range(task.parts)]
            request = protocol.Join(data, results, sharing.rows)
        else:
            request = protocol.RunShare(data, share.parts, sharing.rows)
        member.post(request, share, sharing.loan)

    def _post_whole(
        self, worker_set: WorkerSet, member: WorkerProcess, queue: collections.deque[Ticket]
    ) -> None:
        most = self._tasks_per_request(worker_set, queue[0].task.parts)
        tickets: list[Ticket] = []
        wholes = []
        while queue and len(tickets) < most:
            ticket = queue.popleft()
            if ticket.done:
                continue
            try:
                data = member.pack(ticket.task.data, "item")
            except TypeError as error:
                ticket.finish(Failure(error))
                continue
            tickets.append(ticket)
            wholes.append(protocol.Whole(data, ticket.task.parts, dict(ticket.crashes)))
        if tickets:
            # Room for the most, so that all requests can use the same buffers.
            loan = member.borrow(worker_set.costs.buffer_bytes * most)
            member.post(protocol.RunTasks(wholes), tickets, loan)

    def _tasks_per_request(self, worker_set: WorkerSet, parts: int) -> int:
        fitting = max(1, _MOST_REQUEST_BYTES // (worker_set.costs.buffer_bytes + 1))
        wanted = min(worker_set.costs.tasks_per_request(parts), fitting, _MOST_TASKS)
        if not self._single_items:
            return max(1, min(wanted, self._look_ahead.size // (2 * self._workers)))
        # Each worker has two requests, and the channel is refilled when it is half empty.
        self._look_ahead.want(4 * self._workers * wanted)
        return max(1, min(wanted, self._look_ahead.size // (4 * self._workers)))

    def _settle_share(self, worker_set: WorkerSet, share: TaskShare, reply: Reply) -> None:
        sharing = share.sharing
        if sharing.abandoned:
            return
        if reply.packets is None:  # An example that cannot be sent, say, though its batch can.
            self._abandon(sharing)
        elif share.parts is None:
            self._deliver(worker_set, [sharing.ticket], reply, sharing.loan)
        else:
            worker_set.costs.learn_time(reply.seconds, len(share.parts))
            worker_set.costs.learn_rows(reply, sharing.ticket.task.parts)
            sharing.ticket.seconds += reply.seconds
            sharing.ticket.cpu += reply.cpu
            sharing.results.update(zip(share.parts, reply.packets))
            if len(sharing.results) == sharing.ticket.task.parts:
                self._shares.appendleft(TaskShare(sharing, None))

    def _abandon(self, sharing: SharedTask) -> None:
        if not sharing.abandoned:
            sharing.abandoned = True
            sharing.ticket.may_share = False
            self._waiting.appendleft(sharing.ticket)

    def _deliver(
        self, worker_set: WorkerSet, tickets: list[Ticket], reply: Reply, loan: Loan | None
    ) -> None:
        assert reply.packets is not None
        worker_set.costs.learn_size(reply.needed, len(tickets))
        shared = loan.array if loan else None
        scarce = loan is not None and worker_set.memory.in_use() > self._most_buffers
        for ticket, packet in zip(tickets, reply.packets):
            if scarce:
                copies = [pickling.resolve(blob, shared).copy() for blob in packet.blobs]
                packet = packet._replace(blobs=copies)
            ticket.seconds += reply.seconds / len(tickets)
            ticket.cpu += reply.cpu / len(tickets)
            ticket.finish(_outcome(packet, shared))


def _outcome(packet: Packet, shared: Any) -> object:
    try:
        return pickling.unpack(packet, shared)
    except Exception as error:
        error.add_note("Raised in unpickling a result from a worker process.")
        return Failure(error)


def _is_light(task: Task) -> bool:
    try:
        return pickling.Packer(_MOST_SHARED_DATA, set()).pack(task.data).size() < _MOST_SHARED_DATA
    except Exception:  # It fails again, with a better message, when it is sent whole.
        return False
