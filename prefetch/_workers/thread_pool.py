"""Threads that take work from one queue."""

import queue
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from prefetch._runtime.scope import Scope
from prefetch._runtime.threads import Awaited, Waiting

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
