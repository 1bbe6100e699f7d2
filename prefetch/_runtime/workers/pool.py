"""Feeds tasks to workers, a bounded way ahead, and gives their results in order."""

from typing import Any, Protocol

from prefetch._core.cursor import Pairs
from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import Awaited, Wakeup
from prefetch._runtime.workers.tasks import Task, Work
from prefetch._runtime.workers.threads import Job, ThreadWorkers


class Workers(Protocol):
    """Whatever does the tasks. It ends when its scope is cancelled.

    Attributes:
        finished: Rings when a job has its outcome.
    """

    finished: Wakeup

    def start(self) -> None: ...

    def submit(self, task: Task) -> Job: ...


def run_on_workers(scope: Scope, work: Work, tasks: Pairs[Task], burst: int = 1) -> Pairs[Any]:
    """The result of each task, or a `Failure`."""
    execution = scope.meter.execution
    workers = ThreadWorkers(scope, work, execution.workers)
    jobs: Channel[Job] = Channel(scope, execution.buffer, burst=burst)
    scope.on_close(jobs.close)
    return _results(scope, workers, jobs.feed(_submitted(workers, tasks)))


def _submitted(workers: Workers, tasks: Pairs[Task]) -> Pairs[Job]:
    """Runs on the feeding thread, so that starting many workers costs the caller nothing."""
    workers.start()
    for task, cursor in tasks:
        yield workers.submit(task), cursor


def _results(scope: Scope, workers: Workers, jobs: Pairs[Job]) -> Pairs[Any]:
    for job, cursor in jobs:
        while not job.outcome:
            scope.check()
            workers.finished.wait(Awaited.ITEM)
        for seconds, cpu in job.times:
            scope.meter.work += seconds
            scope.meter.cpu += cpu
        yield job.outcome.pop(), cursor
