"""What a request is for: a list of `Ticket`s, or a `TaskShare` of one."""

import dataclasses
from collections.abc import Callable

from prefetch._memory.shared_files import IDLE
from prefetch._processes import protocol
from prefetch._processes.batch_memory import Loan
from prefetch._processes.pickling import Packet
from prefetch._processes.worker_set import WorkerProcess
from prefetch._workers.tasks import Task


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
