"""Feeds tasks to workers, a bounded way ahead, and gives their results in order."""

import itertools
from typing import Any

from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Pairs
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.options import Staff, Workers
from prefetch._workers.self_sizing import SelfSizingWorkers
from prefetch._workers.tasks import Job, Task, Terms, Work
from prefetch._workers.thread_workers import ThreadWorkers

# After the first, every result with a number that is a multiple of this is weighed.
_WEIGH_EVERY = 32


def run_on_workers(
    scope: Scope, staff: Staff, work: Work, tasks: Pairs[Task], terms: Terms
) -> Pairs[Any]:
    """The result of each task, or a `Failure`."""
    jobs: Channel[Job] = Channel(scope, scope.meter.execution.buffer)
    scope.on_close(jobs.close)
    look_ahead = LookAhead(jobs, scope.meter, terms.single_items)
    workers: Workers
    if staff.pool is not None:
        workers = staff.pool.for_pass(scope, work, terms, look_ahead)
    elif staff.sizes_itself:
        workers = SelfSizingWorkers(scope, work, staff.learned, look_ahead)
    else:
        workers = ThreadWorkers(scope, work, staff.count)
    submitted = _submitted(workers, tasks, copies_work=staff.processes)
    return _results(scope, staff, workers, jobs.feed(submitted), look_ahead)


def _submitted(workers: Workers, tasks: Pairs[Task], copies_work: bool) -> Pairs[Job]:
    """Runs on the feeding thread, so that starting many workers costs the caller nothing."""
    if copies_work:  # Opening the input may change the work, as `set_epoch` does.
        first = list(itertools.islice(tasks, 1))
        if not first:
            return
        tasks = itertools.chain(iter(first), tasks)
        del first
    workers.start()
    for task, cursor in tasks:
        yield workers.submit(task), cursor


def _results(
    scope: Scope, staff: Staff, workers: Workers, jobs: Pairs[Job], look_ahead: LookAhead
) -> Pairs[Any]:
    meter = scope.meter
    may_grow = staff.sizes_itself or staff.processes
    for number, (job, cursor) in enumerate(jobs):
        while not job.outcome:
            scope.check()
            if workers.failure is not None:
                raise workers.failure
            workers.finished.wait()
        for seconds, cpu in job.times:
            meter.work += seconds
            meter.cpu += cpu
        if may_grow and number % _WEIGH_EVERY == 0:
            look_ahead.weigh(job.outcome[0])
        yield job.outcome.pop(), cursor
