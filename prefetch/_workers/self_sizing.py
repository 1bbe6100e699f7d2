"""Threads whose number follows the work."""

import collections
import math
import threading
from functools import partial
from typing import Any

from prefetch._runtime.meter import clock
from prefetch._runtime.threads import Wakeup
from prefetch._workers.options import Pass
from prefetch._workers.sizing import MOST, LearnedSize, Sizer, Totals
from prefetch._workers.tasks import Failure
from prefetch._workers.thread_pool import PARTS_PER_WORKER, ThreadFuture, ThreadWorkers

# Parts to have at hand for each thread, so that one slow part does not leave the others idle.
_PARTS_AHEAD = 2 * PARTS_PER_WORKER
_LOOK_SECONDS = 0.002


class SelfSizingWorkers(ThreadWorkers):
    """Threads are started when first wanted. Those whose number is beyond the size then sleep."""

    def __init__(self, this_pass: Pass, learned: LearnedSize) -> None:
        count = this_pass.scope.meter.workers = learned.threads
        self._learned = learned
        self._sizer = Sizer(count)
        self._size = count
        self._parts_per_task = 1
        self._recalls = [Wakeup("work") for _ in range(count)]
        self._tallies: collections.deque[float] = collections.deque()  # Each part's seconds.
        self._began = [0.0] * MOST  # When each worker began its present part.
        self._parts = 0
        self._busy_seconds = 0.0
        self._next_look = 0.0
        self._looking = threading.Lock()
        super().__init__(this_pass)

    def submit(self, task: Any) -> ThreadFuture:
        future = self._queue(task, MOST)
        if future.count > self._parts_per_task or self._next_look == 0:
            self._parts_per_task = future.count
            self._ask_for_tasks()
        # Half of what is ahead may be done already, and the rest must keep every thread at work.
        parts_at_hand = self._look_ahead.size * self._parts_per_task // 2
        self._parts_each = min(PARTS_PER_WORKER, max(1, parts_at_hand // self._size))
        return future

    def _take_tasks(self, worker: int) -> None:
        if worker >= self._count and isinstance(outcome := self._starts.pop(worker), Failure):
            self._fail(outcome.error)
            return
        while not self._scope.cancelled:
            if worker >= self._size:
                self._recalls[worker].wait()
                continue
            future = self._pool.take()
            if future is None:
                return
            self._began[worker] = clock()
            self._join_in(worker, future)
            if future.todo:  # This thread has been sent to sleep, or cancelled.
                self._pool.put(future)
            del future

    def _goes_on(self, worker: int) -> bool:
        now = clock()
        self._tallies.append(now - self._began[worker])
        self._began[worker] = now
        if now >= self._next_look and self._looking.acquire(blocking=False):
            try:
                self._look(now)
            finally:
                self._looking.release()
        return worker < self._size

    def _look(self, now: float) -> None:
        self._next_look = now + _LOOK_SECONDS
        while self._tallies:
            self._busy_seconds += self._tallies.popleft()
            self._parts += 1
        self._sizer.observe(Totals(now, self._parts, self._busy_seconds))
        self._learned.threads = self._sizer.best
        self._scope.meter.workers = self._sizer.best
        if self._sizer.size != self._size:
            self._resize(self._sizer.size)

    def _resize(self, size: int) -> None:
        self._size = size
        self._ask_for_tasks()
        for recall in self._recalls[:size]:
            recall.ring()
        while len(self._recalls) < size and not self._scope.cancelled:
            self._recalls.append(Wakeup("work"))
            try:
                self._pool.add_thread(partial(self._serve, len(self._recalls) - 1))
            except RuntimeError:  # The system has no more threads, so more will gain nothing.
                self._recalls.pop()
                return

    def _ask_for_tasks(self) -> None:
        self._look_ahead.want(1 + math.ceil(_PARTS_AHEAD * self._size / self._parts_per_task))

    def _wake(self) -> None:
        super()._wake()
        for recall in self._recalls.copy():
            recall.ring()
