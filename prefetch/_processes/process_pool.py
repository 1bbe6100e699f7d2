"""Keeps a recipe's worker processes from one pass to the next, and ends them with the recipe."""

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from prefetch._processes.dispatcher import Dispatcher, Setup
from prefetch._processes.pickling import Packer, Packet
from prefetch._processes.repeats import DrawWarnings
from prefetch._processes.schedule import Ticket
from prefetch._processes.worker_set import WorkerSet, unsendable
from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import Awaited, Wakeup
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.tasks import Job, PassOptions, Task, Work

# How long a pass waits for a cancelled one to give its processes back, before it starts its own.
_HANDOVER_SECONDS = 2.0


class ProcessPool:
    """Owns the sets of workers of one recipe: usually one, and more if passes run at the same time.

    Attributes:
        persistent: Whether workers keep their copies of the work from one pass to the next.
        messages: All that have been sent, since each new copy of the work must get them too.
    """

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self.messages: list[Packet] = []
        self.warnings = DrawWarnings()
        self._worker_sets: dict[int, list[WorkerSet]] = {}  # By process, since a fork copies this.
        weakref.finalize(self, _close_all, self._worker_sets)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a recipe has processes of its own."""
        return ProcessPool, (self.persistent,), {"messages": list(self.messages)}

    def send(self, message: object) -> None:
        packer = Packer(sys.maxsize, self._shipped_tokens())
        try:
            self.messages.append(packer.pack(message))
        except Exception as error:
            raise unsendable(message, "data", error) from error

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
            pool.messages,
            pool.warnings,
        )
        self._pool = pool
        self._dispatcher = Dispatcher(work, setup, self._started.ring)
        self._first = True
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

    def submit(self, task: Task) -> Job:
        job = Job()
        self._dispatcher.submit(Ticket(task, partial(_deliver, job, self.finished), self._first))
        self._first = False
        return job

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


def _deliver(job: Job, finished: Wakeup, outcome: object, seconds: float, cpu: float) -> None:
    job.times.append((seconds, cpu))
    job.outcome.append(outcome)
    finished.ring()
