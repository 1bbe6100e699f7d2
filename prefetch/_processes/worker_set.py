"""The worker processes that one pass uses, and what each has been sent."""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from prefetch._processes import blame, protocol
from prefetch._processes.batch_memory import BatchMemory, Loan
from prefetch._processes.costs import Costs
from prefetch._processes.launch import Process
from prefetch._processes.pickling import Packer, Packet
from prefetch._processes.shipping import Arena, Shipment


class Pending(NamedTuple):
    """A request that has no reply yet, and what its sender needs to know when one comes."""

    number: int
    purpose: Any
    loan: Loan | None


class WorkerProcess:
    """A worker process, and what it has been sent.

    Attributes:
        blocked: Whether some of it waits for room in the socket.
        has_copy: Whether it holds a copy of the work.
        messages: How many of the recipe's messages that copy has been sent.
        tokens: The classes that it knows.
        mapped: The shared buffers that it has.
    """

    def __init__(self, worker: int, memory: BatchMemory) -> None:
        self.worker = worker
        self.process = Process()
        self.pending: collections.deque[Pending] = collections.deque()
        self.has_copy = False
        self.blocked = False
        self.messages = 0
        self.tokens: set[int] = set()
        self.mapped: set[int] = set()
        self._memory = memory
        self._sent = 0

    def pack(self, value: object, name: str) -> Packet:
        """`value` for this worker, to which it must then be sent."""
        packer = Packer(protocol.LEAST_SHARED, self.tokens)
        try:
            packet = packer.pack(value)
        except Exception as error:
            raise unsendable(value, name, error) from error
        self.tokens.update(packer.introduced)
        return packet

    def post(
        self,
        request: protocol.Request,
        purpose: object = None,
        loan: Loan | None = None,
        descriptor: int | None = None,
    ) -> None:
        retired = [number for number in self.mapped if number not in self._memory]
        self.mapped.difference_update(retired)
        if loan and loan.number not in self.mapped:
            self.mapped.add(loan.number)
            descriptor = loan.descriptor
        self._sent += 1
        buffer = loan.number if loan else None
        envelope = protocol.Envelope(self._sent, request, buffer, retired)
        self.process.connection.post(envelope, descriptor)
        if not isinstance(request, protocol.End):
            self.pending.append(Pending(self._sent, purpose, loan))


class WorkerSet:
    """Processes and their shared memory. One pass uses them at a time."""

    def __init__(self) -> None:
        self.members: dict[int, WorkerProcess] = {}
        self.memory = BatchMemory()
        self.costs = Costs()
        self.arena = Arena()
        self.shipment: Shipment | None = None
        self.user_is_leaving: Callable[[], bool] = lambda: False
        self.in_use = threading.Lock()
        self.closed = False

    def member(self, worker: int) -> WorkerProcess:
        """The worker of that number, started anew if it has died."""
        if worker in self.members and not self.members[worker].process.is_alive():
            self.remove(worker)
        if worker not in self.members:
            self.members[worker] = WorkerProcess(worker, self.memory)
        return self.members[worker]

    def remove(self, worker: int) -> None:
        if member := self.members.pop(worker, None):
            member.process.close()

    def ship(self, work: object) -> None:
        """Takes the copy of `work` that the workers start from."""
        self.shipment = None
        try:
            self.shipment = self.arena.store(work)
        except MemoryError:
            raise
        except Exception as error:
            raise unsendable(work, "the work", error) from error

    def close(self) -> None:
        self.closed = True
        members = list(self.members.values())
        for member in members:
            member.process.kill()
        if self.in_use.acquire(blocking=False):  # Or else exit has come in the middle of a pass.
            for member in members:
                self.remove(member.worker)
            self.memory.clear()
            self.arena.close()


def unsendable(value: object, name: str, error: Exception) -> TypeError:
    return TypeError(
        f"{blame.explain(value, name, error)} Make it in the worker, on first use or in "
        "worker_init_fn, and leave it out of __getstate__. Or use threads."
    )
