"""Threads that share one large copy."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from prefetch._runtime.scope import Scope
from prefetch._workers.thread_pool import ThreadPool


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
