"""Runs a stage's tasks on the user's `concurrent.futures.Executor`, as worker processes would.

A task only names the copy of the work that it needs. A worker that lacks that copy says so, and the
task is sent again with it.
"""

import collections
import concurrent.futures
import itertools
import queue
import secrets
import sys
from typing import Any

import numpy as np

from prefetch._errors import add_note
from prefetch._processes.wire import blame, pickling, protocol, settings, shipping
from prefetch._processes.wire.pickling import Packer, Packet
from prefetch._processes.worker import remote
from prefetch._workers.options import Pass, Processes, Workers
from prefetch._workers.tasks import Failure, Future

_ended: collections.deque[str] = collections.deque(maxlen=16)  # Copies that workers may drop.

# A task, its pickle, and the worker whose lack it is to supply, if any.
Sent = tuple[Future, Packet, str | None]


class ExecutorPool(Processes):
    """Stands where a `ProcessPool` would. The executor stays the user's to shut down."""

    def __init__(self, executor: concurrent.futures.Executor) -> None:
        if not isinstance(executor, concurrent.futures.Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, not {executor!r}. "
                "For Dask, pass client.get_executor()."
            )
        if isinstance(executor, concurrent.futures.ThreadPoolExecutor):
            raise ValueError(remote.IN_THIS_PROCESS)
        self.executor = executor
        self.messages: list[Packet] = []

    def send(self, message: object) -> bool:
        self.messages.append(blame.pack(Packer(sys.maxsize, set(self.tokens)), message, "data"))
        return True

    def for_pass(self, this_pass: Pass) -> Workers:
        return ExecutorWorkers(this_pass, self)


class ExecutorWorkers(Workers):
    """One thread submits the tasks and unpickles their results. Others only post events to it."""

    def __init__(self, this_pass: Pass, pool: ExecutorPool) -> None:
        super().__init__(this_pass)
        self._pool = pool
        self._copy = secrets.token_hex(8)
        self._copies_sent = itertools.count()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._queued: collections.deque[Future] = collections.deque()
        self._in_flight: dict[concurrent.futures.Future[Any], Sent] = {}
        # For each worker to which supplies are on their way, the other tasks that it turned down.
        self._parked: dict[str, list[Sent]] = {}
        self._scope.on_cancel(self._wake)

    def start(self) -> None:
        shipment = shipping.pack_work(self._work)
        self._pool.tokens = shipment.tokens
        # Its arrays are views, and a worker that joins later must get them as they are now.
        packet = shipment.packet._replace(blobs=list(map(np.array, shipment.packet.blobs)))
        shipment, theirs = shipment._replace(packet=packet), settings.for_another_machine()
        self._begin = protocol.Begin(shipment, theirs, 0, self._count, self._options.key, None)
        self._scope.context.threads.spawn(f"{self._name} executor", self._drive)

    def submit(self, task: Any) -> Future:
        future = Future(task, self.finished.ring)
        self._events.put(future)
        return future

    def _wake(self) -> None:
        self._events.put(None)
        super()._wake()

    def _drive(self) -> None:
        try:
            while (event := self._events.get()) is not None:
                if isinstance(event, Future):
                    self._queued.append(event)
                else:
                    self._settle(event)
                del event
                self._send_queued()
        except BaseException as error:
            self._fail(error)
        finally:
            _ended.append(self._copy)
            del self._begin
            while self._in_flight:
                self._in_flight.popitem()[0].cancel()

    def _send_queued(self) -> None:
        parked = sum(map(len, self._parked.values()))
        while self._queued and len(self._in_flight) + parked < self._count:
            future = self._queued.popleft()
            try:
                packer = Packer(protocol.LEAST_SHARED, set(self._pool.tokens))
                packet = blame.pack(packer, future.task, "item")
            except TypeError as error:
                future.finish(Failure(error))
            else:
                self._send(future, packet)

    def _send(self, future: Future, task: Packet, lacks: remote.Lacks | None = None) -> None:
        messages = self._pool.messages[:]
        supplies = None
        if lacks is not None and lacks.has_work:
            supplies = self._begin._replace(shipment=None), messages
        elif lacks is not None:
            supplies = self._begin._replace(worker=next(self._copies_sent) % self._count), messages
        request = remote.Request(self._copy, list(_ended), len(messages), task, supplies)
        submitted = self._pool.executor.submit(remote.run, request)
        self._in_flight[submitted] = future, task, lacks.worker if lacks else None
        submitted.add_done_callback(self._events.put)

    def _settle(self, done: "concurrent.futures.Future[Any]") -> None:
        future, task, supplied = self._in_flight.pop(done)
        for other, its_task, _ in self._parked.pop(supplied, ()) if supplied else ():
            self._send(other, its_task)
        try:
            reply = done.result()
        except BaseException as error:
            add_note(error, f"The executor failed on {self._work.describe(future.task, None)}.")
            raise
        if isinstance(reply, remote.Lacks):
            if reply.worker in self._parked:
                self._parked[reply.worker].append((future, task, None))
            else:
                self._parked[reply.worker] = []
                self._send(future, task, reply)
        elif reply.error is not None:
            raise pickling.unpack(reply.error)
        else:
            future.times.append((reply.seconds, reply.cpu))
            future.finish(protocol.unpack_result(reply.packets[0]))
