"""Feeds tasks to workers, a bounded way ahead, and gives their results in order."""

import itertools
from typing import Any

from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Pairs
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.options import WorkerOptions, Workers
from prefetch._workers.self_sizing import SelfSizingWorkers
from prefetch._workers.tasks import Job, PassOptions, Task, Work
from prefetch._workers.thread_workers import ThreadWorkers

# After the first, every input and result with a number that is a multiple of this is weighed.
_WEIGH_EVERY = 32


def run_on_workers(
    scope: Scope,
    worker_options: WorkerOptions,
    work: Work,
    tasks: Pairs[Task],
    pass_options: PassOptions,
) -> Pairs[Any]:
    """The result of each task, or a `Failure`."""
    jobs: Channel[Job] = Channel(scope, scope.meter.execution.buffer)
    scope.on_close(jobs.close)
    look_ahead = LookAhead(jobs, scope.meter, pass_options.single_items)
    workers: Workers
    if worker_options.pool is not None:
        workers = worker_options.pool.for_pass(scope, work, pass_options, look_ahead)
    elif worker_options.sizes_itself:
        workers = SelfSizingWorkers(scope, work, worker_options.learned, look_ahead)
    else:
        workers = ThreadWorkers(scope, work, worker_options.count)
    if worker_options.may_read_further:
        tasks = _weighed(tasks, look_ahead)
    submitted = _submitted(workers, tasks, copies_work=worker_options.processes)
    return _results(scope, worker_options, workers, jobs.feed(submitted), look_ahead)


def _weighed(tasks: Pairs[Task], look_ahead: LookAhead) -> Pairs[Task]:
    for number, pair in enumerate(tasks):
        if number % _WEIGH_EVERY == 0:
            look_ahead.weigh_input(pair[0].data)
        yield pair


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
    scope: Scope,
    worker_options: WorkerOptions,
    workers: Workers,
    jobs: Pairs[Job],
    look_ahead: LookAhead,
) -> Pairs[Any]:
    meter = scope.meter
    may_grow = worker_options.may_read_further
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
            look_ahead.weigh_result(job.outcome[0])
        yield job.outcome.pop(), cursor
