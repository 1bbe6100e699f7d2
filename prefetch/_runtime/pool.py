"""Runs tasks on worker threads, and gives their results in order."""

import collections
import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from jax.profiler import TraceAnnotation

from prefetch._runtime.channel import Channel
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs
from prefetch._runtime.threads import Bell, ring

# Joining a task has a cost, so a worker is called in only for this many of its parts.
_PARTS_PER_WORKER = 16


class Failure(NamedTuple):
    """Stands for the result of a call that raised."""

    error: BaseException


class Task(NamedTuple):
    """`join([work(part) for part in parts])`, with a `Failure` for each part that raises.

    Workers share the parts of the oldest task, so it is ready sooner and fewer are half made.
    """

    work: Callable[[Any], Any]
    parts: Sequence[Any]
    join: Callable[[list[Any]], Any] = itemgetter(0)


def attempt(fn: Callable[[Any], Any], argument: Any, catch: type[BaseException] = Exception) -> Any:
    try:
        return fn(argument)
    except catch as error:
        return Failure(error)


def run_here(scope: Scope, task: Task) -> Any:
    """The result of `task`, computed on this thread."""
    results = [attempt(task.work, part) for part in task.parts if not scope.cancelled]
    scope.check()
    return attempt(task.join, results)


def run_on_workers(
    scope: Scope,
    tasks: Iterator[tuple[Task, Cursor]],
    start: Callable[[int], Any] | None = None,
    burst: int = 1,
) -> Pairs:
    """The result of each task. Every worker has called `start(worker)` before the first begins."""
    pool = _Pool(scope, start)
    jobs = Channel(scope, scope.meter.buffer, burst=burst).feed(pool.submit(tasks), courteous=False)
    return pool.results(jobs)


class _Job:
    """A task in progress. Workers meet only in `pop`, which is atomic."""

    def __init__(self, task: Task) -> None:
        self.work, self.join = task.work, task.join
        self.todo = collections.deque(enumerate(task.parts))
        self.results: list[Any] = [None] * len(self.todo)
        self.countdown = list(range(len(self.todo)))
        self.outcome: list[Any] = []
        self.times: list[tuple[float, float]] = []  # Each helper's, in all and on a core.

    def help(self, scope: Scope) -> None:
        began, cpu, outcome = clock(), time.thread_time(), []
        with contextlib.suppress(IndexError):
            while not scope.cancelled:
                index, part = self.todo.popleft()
                self.results[index] = attempt(self.work, part, BaseException)
                if self.countdown.pop() == 0:
                    outcome = [attempt(self.join, self.results, BaseException)]
                    self.results = []
                    break
        self.times.append((clock() - began, time.thread_time() - cpu))
        self.outcome.extend(outcome)


class _Pool:
    def __init__(self, scope: Scope, start: Callable[[int], Any] | None) -> None:
        self._scope, self._meter, self._workers = scope, scope.meter, scope.meter.workers
        self._name = f"prefetch: {scope.meter.name}"
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._finished, self._started = Bell(), Bell()
        self._starts = [_Job(Task(start, [i])) for i in range(self._workers)] if start else []
        scope.on_cancel(self._wake)

    def submit(self, tasks: Iterator[tuple[Task, Cursor]]) -> Pairs:
        """Runs on the feeding thread, so that starting many workers costs the caller nothing."""
        for i in range(self._workers):
            self._scope.check()
            self._scope.crew.spawn(f"{self._name} worker {i}", partial(self._work, i))
        for job in self._starts:
            if isinstance(outcome := self._await(job, self._started), Failure):
                raise outcome.error
        parts_each = 1  # The caller is waiting for the first.
        for task, cursor in tasks:
            job = _Job(task)
            for _ in range(min(self._workers, math.ceil(len(task.parts) / parts_each))):
                self._queue.put(job)
            parts_each = _PARTS_PER_WORKER
            yield job, cursor

    def results(self, jobs: Channel) -> Pairs:
        try:
            for job, cursor in jobs:
                outcome = self._await(job, self._finished)
                for seconds, cpu in job.times:
                    self._meter.work += seconds
                    self._meter.cpu += cpu
                yield outcome, cursor
        finally:
            jobs.close()

    def _await(self, job: _Job, bell: Bell) -> Any:
        while not job.outcome:
            self._scope.check()
            bell.get()
        return job.outcome.pop()

    def _work(self, worker: int) -> None:
        if self._starts:
            self._starts[worker].help(self._scope)
            ring(self._started)
        while (job := self._queue.get()) is not None:
            if job.todo:
                with TraceAnnotation(self._name):
                    job.help(self._scope)
                if job.outcome:
                    ring(self._finished)
            del job
        self._queue.put(None)  # For the next worker.

    def _wake(self) -> None:
        self._queue.put(None)
        ring(self._finished)
        ring(self._started)
