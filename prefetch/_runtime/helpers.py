"""Threads that take a share of one large copy."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Sequence

from prefetch._runtime.scope import Scope
from prefetch._runtime.wakeup import next_work


class _Job:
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


class Helpers:
    """They start when first needed, and end with their scope."""

    def __init__(self, scope: Scope) -> None:
        self._threads = scope.run.threads
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._count = 0
        self._stopped = False
        self._starting = threading.Lock()
        scope.on_cancel(self._stop)

    def run_parts(self, parts: Sequence[Callable[[], None]]) -> None:
        """Returns when all have run. The caller takes part, so it never waits for a free helper."""
        job = _Job(parts)
        with self._starting:
            while self._count < len(parts) - 1 and not self._stopped:
                self._threads.spawn(f"prefetch: copy {self._count}", self._help)
                self._count += 1
        for _ in parts[1:]:
            self._jobs.put(job)
        job.run_parts()
        for outcome in [job.outcomes.get() for _ in parts]:
            if outcome is not None:
                raise outcome

    def _help(self) -> None:
        while (job := next_work(self._jobs)) is not None:
            job.run_parts()
        self._jobs.put(None)  # For the next helper.

    def _stop(self) -> None:
        self._stopped = True
        self._jobs.put(None)
