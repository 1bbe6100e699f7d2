"""Threads that take work from one queue, and those among them that share a large copy."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import Awaited, Waiting

T = TypeVar("T")


class ThreadPool(Generic[T]):
    """Its threads end when its scope is cancelled.

    Attributes:
        size: How many threads it has started.
        put: Queues a piece of work.
    """

    def __init__(self, scope: Scope, name: str) -> None:
        self._threads = scope.run.threads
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
        with Waiting(Awaited.WORK):
            work = self._queue.get()
        if work is None:
            self._queue.put(None)  # For the next thread.
        return work


class _Copy:
    def __init__(self, parts: Sequence[Callable[[], None]]) -> None:
        self._todo = collections.deque(parts)
        self.outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run_parts(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._run(self._todo.popleft())

    def _run(self, part: Callable[[], None]) -> None:
        try:
            part()
        except BaseException as error:
            self.outcomes.put(error)
        else:
            self.outcomes.put(None)


class CopyThreads:
    """They start when first needed. They are not the workers, since a worker waits for its copy."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._pool: ThreadPool[_Copy] = ThreadPool(scope, "copy")
        self._starting = threading.Lock()

    def run_parts(self, parts: Sequence[Callable[[], None]]) -> None:
        """Returns when all have run. The caller takes part, so it never waits for a free thread."""
        pool = self._pool
        copy = _Copy(parts)
        with self._starting:
            while pool.size < len(parts) - 1 and not self._scope.cancelled:
                pool.add_thread(partial(pool.serve, _Copy.run_parts))
        for _ in parts[1:]:
            pool.put(copy)
        copy.run_parts()
        for outcome in [copy.outcomes.get() for _ in parts]:
            if outcome is not None:
                raise outcome
