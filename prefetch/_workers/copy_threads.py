"""Threads that share one large copy."""

import collections
import contextlib
import operator
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from prefetch._runtime.scope import Scope
from prefetch._workers.tasks import Failure, attempt
from prefetch._workers.thread_pool import ThreadPool


class CopyThreads:
    """They start when first needed. They are not the workers, since a worker waits for its copy."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._pool: ThreadPool[Callable[[], None]] = ThreadPool(scope, "copy")
        self._starting = threading.Lock()

    def run_parts(self, parts: Sequence[Callable[[], None]]) -> None:
        """Returns when all have run. The caller takes part, so it never waits for a free thread."""
        pool = self._pool
        todo = collections.deque(parts)
        outcomes: queue.SimpleQueue[object] = queue.SimpleQueue()

        def take_part() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    outcomes.put(attempt(todo.popleft(), catch=BaseException))

        with self._starting:
            while pool.size < len(parts) - 1 and not self._scope.cancelled:
                pool.add_thread(partial(pool.serve, operator.call))
        for _ in parts[1:]:
            pool.put(take_part)
        take_part()
        for outcome in [outcomes.get() for _ in parts]:
            if isinstance(outcome, Failure):
                raise outcome.error
