"""Keeps a stage's worker processes from one pass to the next, and ends them with the stage."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from prefetch._processes.parent.dispatcher import Dispatcher, Setup
from prefetch._processes.parent.worker_set import WorkerSet
from prefetch._processes.wire import blame
from prefetch._processes.wire.pickling import Packer, Packet, unpack
from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import Awaited, Wakeup
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.tasks import Future, PassOptions, Work

# How long a pass waits for a cancelled one to give its processes back, before it starts its own.
_HANDOVER_SECONDS = 2.0


class ProcessPool:
    """Owns the sets of workers of one stage: usually one, and more if passes run at the same time.

    Attributes:
        persistent: Whether the processes last from one pass to the next.
        is_default: Whether the user left the choice to us. Then each pass gets a new copy of the
            work, even in persistent processes, and one thread stands in if it cannot be sent.
        is_abandoned: Whether that has happened.
        messages: All that have been sent, since each new copy of the work must get them too.
    """

    def __init__(self, persistent: bool = False, is_default: bool = False) -> None:
        self.persistent = persistent
        self.is_default = is_default
        self.is_abandoned = False
        self.messages: list[Packet] = []
        self._sending = threading.RLock()
        self._worker_sets: dict[int, list[WorkerSet]] = {}  # By process, since a fork copies this.
        weakref.finalize(self, _close_all, self._worker_sets)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a pipeline has processes of its own."""
        return ProcessPool, (self.persistent, self.is_default), {"messages": list(self.messages)}

    def send(self, message: object) -> bool:
        """False if the pool has been abandoned, so that the message is for this process."""
        with self._sending:
            if self.is_abandoned:
                return False
            packer = Packer(sys.maxsize, self._shipped_tokens())
            self.messages.append(blame.pack(packer, message, "data"))
            return True

    def abandon(self, receive: Callable[[Any], object]) -> None:
        """Ends the processes for good, and gives `receive` the messages that they were to get."""
        with self._sending:
            self.is_abandoned = True
            for worker_set in self._worker_sets.get(os.getpid(), []):
                if worker_set.user_is_leaving():  # Another pass may be using the rest.
                    worker_set.close()
            while self.messages:
                receive(unpack(self.messages.pop(0)))

    def for_pass(
        self, scope: Scope, work: Work, pass_options: PassOptions, look_ahead: LookAhead
    ) -> "ProcessWorkers":
        return ProcessWorkers(scope, self, work, pass_options, look_ahead)

    def lease(self, is_leaving: Callable[[], bool]) -> WorkerSet:
        """A set, until `give_back`. `is_leaving` says whether that is about to happen."""
        worker_sets = self._worker_sets.setdefault(os.getpid(), [])
        for worker_set in worker_sets[:]:
            wait = _HANDOVER_SECONDS if worker_set.user_is_leaving() else 0
            if worker_set.in_use.acquire(timeout=wait):
                break
        else:
            worker_set = WorkerSet()
            worker_set.in_use.acquire()
            worker_sets.append(worker_set)
        worker_set.user_is_leaving = is_leaving
        return worker_set

    def give_back(self, worker_set: WorkerSet) -> None:
        worker_set.user_is_leaving = lambda: True  # The user's own would keep its pass alive.
        worker_set.in_use.release()

    def _shipped_tokens(self) -> set[int]:
        """The classes that the work has brought, and that a message must not overwrite."""
        worker_sets = self._worker_sets.get(os.getpid(), [])
        return {
            token
            for worker_set in worker_sets
            if worker_set.shipment
            for token in worker_set.shipment.tokens
        }


def _close_all(worker_sets: dict[int, list[WorkerSet]]) -> None:
    for worker_set in worker_sets.pop(os.getpid(), []):
        worker_set.close()


class ProcessWorkers:
    """One thread of the stream's drives them."""

    def __init__(
        self,
        scope: Scope,
        pool: ProcessPool,
        work: Work,
        pass_options: PassOptions,
        look_ahead: LookAhead,
    ) -> None:
        self.finished = Wakeup(Awaited.ITEM)
        self.failure: BaseException | None = None
        self._scope = scope
        self._started = Wakeup(Awaited.WORK)
        setup = Setup(
            scope.meter.name,
            scope.meter.workers,
            pass_options,
            look_ahead,
            pool.persistent,
            pool.persistent and not pool.is_default,
            pool.is_default,
            pool.messages,
        )
        self._pool = pool
        self._dispatcher = Dispatcher(work, setup, self._started.ring, self.finished.ring)
        scope.on_cancel(self._wake)

    def start(self) -> None:
        name = f"prefetch: {self._scope.meter.name} processes"
        self._scope.run.threads.spawn(
            name, self._drive, partial(_stacks, weakref.ref(self._dispatcher))
        )
        while not self._dispatcher.ready:
            self._scope.check()
            if self.failure is not None:
                raise self.failure
            self._started.wait()

    def submit(self, task: Any) -> Future:
        future = Future(task)
        self._dispatcher.submit(future)
        return future

    def _drive(self) -> None:
        try:
            worker_set = self._pool.lease(self._dispatcher.is_cancelled)
            try:
                self._dispatcher.run(worker_set)
            finally:
                self._pool.give_back(worker_set)
        except BaseException as error:
            self.failure = error
            self._wake()

    def _wake(self) -> None:
        self._dispatcher.cancel()
        self._started.ring()
        self.finished.ring()


def _stacks(reference: "weakref.ref[Dispatcher]") -> str:
    """The thread outlives its pass, and must not keep the dataset or the processes alive."""
    dispatcher = reference()
    return "" if dispatcher is None else dispatcher.stacks()
