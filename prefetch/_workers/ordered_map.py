"""The parallel map behind `Pipeline.map` and `DataLoader`: bounded read-ahead, results in order."""

import itertools
import warnings
from functools import partial
from typing import Any

from prefetch._runtime import sharing
from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Pairs
from prefetch._workers.options import LookAhead, Pass, WorkerOptions, Workers
from prefetch._workers.self_sizing import SelfSizingWorkers
from prefetch._workers.tasks import EpochOptions, Future, Unsendable, Work, attempt
from prefetch._workers.thread_pool import ThreadWorkers, until_cancelled

# After the first, every input and result with a number that is a multiple of this is weighed.
_WEIGH_EVERY = 32


def ordered_map(
    scope: Scope, options: WorkerOptions, work: Work, tasks: Pairs[Any], epoch_options: EpochOptions
) -> Pairs[Any]:
    """The result of each task, or a `Failure`."""
    if not options.count:
        return _on_this_thread(scope, work, tasks)
    futures: Channel[Future] = Channel(scope, scope.meter.execution.buffer)
    scope.on_close(futures.close)
    look_ahead = LookAhead(futures, scope.meter, epoch_options.single_items)
    pool = _OnWorkers(options, Pass(scope, work, epoch_options, look_ahead))
    return pool.results(futures.feed(pool.submitted(tasks)))


def _on_this_thread(scope: Scope, work: Work, tasks: Pairs[Any]) -> Pairs[Any]:
    progress = partial(until_cancelled, scope)
    with sharing.in_use(scope, work.subject):
        for task, cursor in tasks:
            yield attempt(work.run, task, scope.memory.for_next_batch(), progress), cursor


class _OnWorkers:
    def __init__(self, options: WorkerOptions, this_pass: Pass) -> None:
        self._options = options
        self._pass = this_pass
        self._workers: Workers
        if options.sizes_itself:
            self._workers = SelfSizingWorkers(this_pass, options.learned)
        elif options.pool is None:
            self._workers = ThreadWorkers(this_pass)
        elif options.pool.is_abandoned:
            self._use_one_thread()
        else:
            self._workers = options.pool.for_pass(this_pass)

    def submitted(self, tasks: Pairs[Any]) -> Pairs[Future]:
        """Runs on the feeding thread, so that starting many workers costs the caller nothing."""
        if self._options.processes:  # Opening the input may change the work, as `set_epoch` does.
            first = list(itertools.islice(tasks, 1))
            if not first:
                return
            tasks = itertools.chain(iter(first), tasks)
            del first
        self._start()
        submit = self._workers.submit
        may_grow = self._options.may_read_further
        for number, (task, cursor) in enumerate(tasks):
            if may_grow and number % _WEIGH_EVERY == 0:
                self._pass.look_ahead.weigh_input(task)
            yield submit(task), cursor

    def results(self, futures: Channel[Future]) -> Pairs[Any]:
        meter = self._pass.scope.meter
        may_grow = self._options.may_read_further
        ready = 0  # How many futures at the front of the channel are known to be done.
        for number, (future, cursor) in enumerate(futures):
            ready = max(0, ready - 1)
            while ready < len(futures.items) and futures.items[ready][0].result:
                ready += 1
            if future.result:
                meter.ready += ready + 1
            while not future.result:
                self._workers.wait(self._workers.finished)
            for seconds, cpu in future.times:
                meter.work += seconds
                meter.cpu += cpu
            if may_grow and number % _WEIGH_EVERY == 0:
                self._pass.look_ahead.weigh_result(future.result[0])
            yield future.result.pop(), cursor

    def _start(self) -> None:
        pool = self._options.pool
        try:
            self._workers.start()
            return
        except Unsendable as error:
            if pool is None or not pool.is_default:
                raise
            cause = error.args[0]
        self._workers.failure = None  # Its traceback is in a cycle with it, and holds the dataset.
        pool.abandon(self._pass.work.receive)
        if self._options.count > 1:
            warn_of_one_thread(cause)
        self._use_one_thread()
        self._workers.start()

    def _use_one_thread(self) -> None:
        meter = self._pass.scope.meter
        meter.workers = 1
        meter.execution = meter.execution._replace(processes=False)
        self._workers = ThreadWorkers(self._pass)


def warn_of_one_thread(cause: str) -> None:
    warnings.warn(
        f"The DataLoader reads on one thread, not in worker processes. {cause} If the dataset is "
        "thread-safe, pass processes=False to read it on num_workers threads.",
        RuntimeWarning,
        stacklevel=2,
    )
