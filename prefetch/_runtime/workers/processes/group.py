"""Keeps a recipe's worker processes from one pass to the next, and ends them with the recipe."""

import collections
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from prefetch._runtime.workers.processes.batch_memory import BatchMemory, Loan
from prefetch._runtime.workers.processes.costs import Costs
from prefetch._runtime.workers.processes.launch import Process
from prefetch._runtime.workers.wire import blame, protocol
from prefetch._runtime.workers.wire.packing import Packer, Packet
from prefetch._runtime.workers.wire.shipping import Arena, Shipment

# How long a pass waits for a cancelled one to give its processes back, before it starts its own.
_HANDOVER_SECONDS = 2.0


class Pending(NamedTuple):
    """A request that has no reply yet, and what its sender needs to know when one comes."""

    number: int
    purpose: Any
    loan: Loan | None


class Member:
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
            raise _unsendable(value, name, error) from error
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


class Group:
    """Processes and their shared memory. One pass uses them at a time."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}
        self.memory = BatchMemory()
        self.costs = Costs()
        self.arena = Arena()
        self.shipment: Shipment | None = None
        self.user_is_leaving: Callable[[], bool] = lambda: False
        self.in_use = threading.Lock()
        self.closed = False

    def member(self, worker: int) -> Member:
        """The worker of that number, started anew if it has died."""
        if worker in self.members and not self.members[worker].process.is_alive():
            self.remove(worker)
        if worker not in self.members:
            self.members[worker] = Member(worker, self.memory)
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
            raise _unsendable(work, "the work", error) from error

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


class Home:
    """Owns the groups of one recipe: usually one, and more if passes run at the same time.

    Attributes:
        persistent: Whether workers keep their copies of the work from one pass to the next.
        messages: All that have been sent, since each new copy of the work must get them too.
    """

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self.messages: list[Packet] = []
        self._groups: dict[int, list[Group]] = {}  # By process, since a fork copies this.
        weakref.finalize(self, _close_all, self._groups)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a recipe has processes of its own."""
        return Home, (self.persistent,), {"messages": list(self.messages)}

    def send(self, message: object) -> None:
        packer = Packer(sys.maxsize, self._shipped_tokens())
        try:
            self.messages.append(packer.pack(message))
        except Exception as error:
            raise _unsendable(message, "data", error) from error

    def lease(self, is_leaving: Callable[[], bool]) -> Group:
        """A group, until `give_back`. `is_leaving` says whether that is about to happen."""
        groups = self._groups.setdefault(os.getpid(), [])
        for group in groups[:]:
            wait = _HANDOVER_SECONDS if group.user_is_leaving() else 0
            if group.in_use.acquire(timeout=wait):
                break
        else:
            group = Group()
            group.in_use.acquire()
            groups.append(group)
        group.user_is_leaving = is_leaving
        return group

    def give_back(self, group: Group) -> None:
        group.user_is_leaving = lambda: True  # The user's own would keep its pass alive.
        group.in_use.release()

    def _shipped_tokens(self) -> set[int]:
        """The classes that the work has brought, and that a message must not overwrite."""
        groups = self._groups.get(os.getpid(), [])
        return {token for group in groups if group.shipment for token in group.shipment.tokens}


def _close_all(groups: dict[int, list[Group]]) -> None:
    for group in groups.pop(os.getpid(), []):
        group.close()


def _unsendable(value: object, name: str, error: Exception) -> TypeError:
    return TypeError(
        f"{blame.explain(value, name, error)} Make it in the worker, on first use or in "
        "worker_init_fn, and leave it out of __getstate__. Or use threads."
    )
