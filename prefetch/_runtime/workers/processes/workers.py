"""Workers that are processes."""

import weakref
from functools import partial

from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import Awaited, Wakeup
from prefetch._runtime.workers.look_ahead import LookAhead
from prefetch._runtime.workers.processes.dispatcher import Dispatcher, Setup
from prefetch._runtime.workers.processes.group import Home
from prefetch._runtime.workers.processes.tickets import Ticket
from prefetch._runtime.workers.tasks import Job, Task, Terms, Work


class ProcessWorkers:
    """One thread of the stream's drives them."""

    def __init__(
        self, scope: Scope, home: Home, work: Work, terms: Terms, look_ahead: LookAhead
    ) -> None:
        self.finished = Wakeup(Awaited.ITEM)
        self.failure: BaseException | None = None
        self._scope = scope
        self._started = Wakeup(Awaited.WORK)
        setup = Setup(scope.meter.name, scope.meter.workers, terms, look_ahead)
        self._dispatcher = Dispatcher(home, work, setup, self._started.ring)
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
            self._dispatcher.run()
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
