"""Workers that are threads."""

import collections
import time
from functools import partial
from typing import Any

from jax.profiler import TraceAnnotation

from prefetch._memory.memory import ORDINARY, Memory
from prefetch._runtime import sharing
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import Awaited, Wakeup
from prefetch._workers.tasks import Failure, Job, Task, Work, attempt
from prefetch._workers.thread_pool import ThreadPool

# Joining a task has a cost, so a worker is called in only for this many of its parts.
_PARTS_PER_WORKER = 16


class SharedJob(Job):
    """A task in progress. Workers meet only in `pop`, which is atomic."""

    def __init__(self, task: Task, memory: Memory) -> None:
        super().__init__()
        self.memory = memory
        self.data = task.data
        self.todo = collections.deque(range(task.parts))
        self.results: list[Any] = [None] * task.parts
        self.parts_remaining = list(range(task.parts))


class ThreadWorkers:
    """They share the parts of the oldest task, so it is ready sooner and fewer are half made."""

    def __init__(self, scope: Scope, work: Work, count: int) -> None:
        self.finished = Wakeup(Awaited.ITEM)
        self.failure: BaseException | None = None
        self._scope = scope
        self._work = work
        self._count = count
        self._memory = scope.memory
        self._name = f"prefetch: {scope.meter.name}"
        self._pool: ThreadPool[SharedJob] = ThreadPool(scope, f"{scope.meter.name} worker")
        self._starts: dict[int, object] = {}
        self._started = Wakeup(Awaited.WORK)
        self._parts_each = 1  # The caller is waiting for the first task.
        scope.on_cancel(self._wake)

    def start(self) -> None:
        """Returns once every worker has called the work's `start`."""
        sharing.wait_for_cancelled_passes(self._scope, self._work.subject)
        for worker in range(self._count):
            self._scope.check()
            self._add_worker(worker)
        for worker in range(self._count):
            while worker not in self._starts:
                self._scope.check()
                self._started.wait()
            outcome = self._starts.pop(worker)
            if isinstance(outcome, Failure):
                raise outcome.error

    def submit(self, task: Task) -> SharedJob:
        job = SharedJob(task, self._memory.for_next_batch())
        for _ in range(min(self._count, -(-task.parts // self._parts_each))):
            self._pool.put(job)
        self._parts_each = _PARTS_PER_WORKER
        return job

    def _add_worker(self, worker: int) -> None:
        self._pool.add_thread(partial(self._serve, worker))

    def _serve(self, worker: int) -> None:
        with sharing.visiting(self._scope, self._work.subject):
            self._starts[worker] = attempt(self._work.start, worker, catch=BaseException)
            self._started.ring()
            self._take_jobs(worker)

    def _take_jobs(self, worker: int) -> None:
        self._pool.serve(partial(self._join_in, worker))

    def _join_in(self, worker: int, job: SharedJob) -> None:
        if job.todo:
            with TraceAnnotation(self._name):
                self._run_parts(job, worker)
        del job  # An error keeps the frames above it, so they must not lead back to it.

    def _goes_on(self, worker: int) -> bool:
        """Called after each part."""
        return True

    def _run_parts(self, job: SharedJob, worker: int) -> None:
        began = clock()
        cpu = time.thread_time()
        outcome = []
        while not self._scope.cancelled:
            try:
                part = job.todo.popleft()
            except IndexError:
                break
            job.results[part] = attempt(self._work.run, job.data, part, catch=BaseException)
            if job.parts_remaining.pop() == 0:
                join = self._work.join
                outcome = [attempt(join, job.data, job.results, job.memory, catch=BaseException)]
                job.data = None
                job.results = []
                job.memory = ORDINARY
            if not self._goes_on(worker) or outcome:
                break
        job.times.append((clock() - began, time.thread_time() - cpu))
        if outcome:
            job.outcome.extend(outcome)
            self.finished.ring()
        del job, outcome  # As in `_join_in`.

    def _wake(self) -> None:
        self._started.ring()
        self.finished.ring()
