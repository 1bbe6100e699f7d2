"""A pool of threads, and the workers that run a pass's tasks on one."""

import collections
import queue
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from jax.profiler import TraceAnnotation

from prefetch._memory.memory import ORDINARY, Memory
from prefetch._runtime import sharing
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Cancelled, Scope
from prefetch._runtime.threads import Waiting
from prefetch._workers.options import Pass, Workers
from prefetch._workers.tasks import Failure, Future, Parts, attempt

T = TypeVar("T")

# Joining a task has a cost, so a worker is called in only for this many of its parts.
PARTS_PER_WORKER = 16


class ThreadPool(Generic[T]):
    """Threads that take work from one queue. They end when its scope is cancelled.

    Attributes:
        size: How many threads it has started.
        put: Queues a piece of work.
    """

    def __init__(self, scope: Scope, name: str) -> None:
        self._threads = scope.context.threads
        self._name = name
        self._queue: queue.SimpleQueue[T | None] = queue.SimpleQueue()
        self.size = 0
        self.put: Callable[[T], None] = self._queue.put
        scope.on_cancel(partial(self._queue.put, None))

    def add_thread(self, target: Callable[[], None]) -> None:
        self._threads.spawn(f"prefetch: {self._name} {self.size}", target)
        self.size += 1

    def serve(self, do: Callable[[T], None]) -> None:
        """A thread's loop."""
        while (work := self.take()) is not None:
            do(work)
            del work  # Or a sleeping thread would keep it alive.

    def take(self) -> T | None:
        """Waits for work. None once the pool has been stopped."""
        with Waiting("work"):
            work = self._queue.get()
        if work is None:
            self._queue.put(None)  # For the next thread.
        return work


def until_cancelled(scope: Scope, count: int) -> Iterator[int]:
    """The `Progress` of a thread."""
    for part in range(count):
        if scope.cancelled:
            raise Cancelled
        yield part


class ThreadFuture(Future):
    """A task that threads may share. They meet only in `pop`, which is atomic."""

    def __init__(
        self, task: Any, on_done: Callable[[], None], memory: Memory, parts: Parts | None
    ) -> None:
        super().__init__(task, on_done)
        self.memory = memory
        self.parts = parts
        self.count = 1 if parts is None else len(parts)
        self.todo = collections.deque(range(self.count))
        self.unfinished = list(range(self.count))


class ThreadWorkers(Workers):
    """They share the parts of the oldest task, so it is ready sooner and fewer are half made."""

    def __init__(self, this_pass: Pass) -> None:
        super().__init__(this_pass)
        scope = self._scope
        self._progress = partial(until_cancelled, scope)
        self._pool: ThreadPool[ThreadFuture] = ThreadPool(scope, f"{scope.meter.name} worker")
        self._starts: dict[int, object] = {}
        self._parts_each = 1  # The caller is waiting for the first task.
        scope.on_cancel(self._wake)

    def start(self) -> None:
        """Returns once every worker has called the work's `start`."""
        sharing.wait_for_cancelled_readers(self._scope, self._work.subject)
        for worker in range(self._count):
            self._scope.check()
            self._pool.add_thread(partial(self._serve, worker))
        for worker in range(self._count):
            while worker not in self._starts:
                self.wait(self._started)
            outcome = self._starts.pop(worker)
            if isinstance(outcome, Failure):
                raise outcome.error

    def submit(self, task: Any) -> ThreadFuture:
        future = self._queue(task, self._count)
        self._parts_each = PARTS_PER_WORKER
        return future

    def _queue(self, task: Any, most_threads: int) -> ThreadFuture:
        memory = self._scope.memory.for_next_batch()
        parts = self._work.split(task, memory) if most_threads > 1 else None
        future = ThreadFuture(task, self.finished.ring, memory, parts)
        for _ in range(min(most_threads, -(-future.count // self._parts_each))):
            self._pool.put(future)
        return future

    def _serve(self, worker: int) -> None:
        with sharing.visiting(self._scope, self._work.subject):
            self._starts[worker] = attempt(self._work.start, worker, catch=BaseException)
            self._started.ring()
            self._take_tasks(worker)

    def _take_tasks(self, worker: int) -> None:
        self._pool.serve(partial(self._join_in, worker))

    def _join_in(self, worker: int, future: ThreadFuture) -> None:
        if future.todo:
            with TraceAnnotation(self._name):
                self._run_parts(future, worker)
        del future  # An error keeps the frames above it, so they must not lead back to it.

    def _goes_on(self, worker: int) -> bool:
        """Called after each part."""
        return True

    def _run_parts(self, future: ThreadFuture, worker: int) -> None:
        began = clock()
        cpu = time.thread_time()
        is_last: list[bool] = []
        claimed = self._claim_parts(future, worker, is_last)
        parts = future.parts
        result = []
        if parts is None:
            arguments = (future.task, future.memory, self._progress)
            for _ in claimed:
                result.append(attempt(self._work.run, *arguments, catch=BaseException))
            del arguments
        else:
            result.append(attempt(parts.run, claimed, catch=BaseException))
            if result[0] is None:
                result = [attempt(parts.join, catch=BaseException)] if is_last else []
        future.times.append((clock() - began, time.thread_time() - cpu))
        if result:
            future.todo.clear()
            future.parts = None
            future.memory = ORDINARY
            future.finish(result.pop())
        del future, claimed, parts, result  # As in `_join_in`.

    def _claim_parts(self, future: ThreadFuture, worker: int, is_last: list[bool]) -> Iterator[int]:
        """The parts for one thread to do. It notes whether that thread finishes the last one."""
        while not self._scope.cancelled:
            try:
                part = future.todo.popleft()
            except IndexError:
                return
            yield part
            if future.unfinished.pop() == 0:
                is_last.append(True)
            if not self._goes_on(worker):
                return
