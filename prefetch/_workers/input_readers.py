"""Reads several open inputs at once, on a few threads, each into a small buffer of its own."""

import collections
import threading
import time
from collections.abc import Generator
from typing import Generic, Self, TypeVar

from prefetch._runtime import sharing
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._runtime.threads import Wakeup
from prefetch._workers.thread_pool import ThreadPool

T = TypeVar("T")

ITEMS_AHEAD = 128

# A worker then moves on, so that a slow input does not keep it from the others.
_TURN_SECONDS = 0.01


class BufferedInput(Generic[T]):
    """An iterator over what the workers have read from one generator."""

    def __init__(
        self,
        scope: Scope,
        generator: Generator[T, None, None],
        turns: "ThreadPool[BufferedInput[T]]",
        item_available: Wakeup,
    ) -> None:
        self.done = False
        self._scope = scope
        self._generator = generator
        self._turns = turns
        self._item_available = item_available
        self._items: collections.deque[T] = collections.deque()
        self._error: BaseException | None = None
        self._awaited = False
        self.closed = False
        self._in_use = threading.Lock()
        self._parked: list[bool] = []  # Whoever pops the one entry, which is atomic, queues a turn.
        self._times: collections.deque[tuple[float, float]] = collections.deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self._items:
            self._wait()
        item = self._items.popleft()
        if self._parked and len(self._items) <= ITEMS_AHEAD // 2:
            self._count_time()
            self._unpark()
        return item

    def take_turn(self) -> None:
        """Runs on a worker."""
        with self._in_use:
            began = clock()
            cpu = time.thread_time()
            ended = self._read(began + _TURN_SECONDS)
            self._times.append((clock() - began, time.thread_time() - cpu))
        if self.closed or self._scope.cancelled:
            self.close()
        elif ended:
            self.done = True
            self._item_available.ring()
        else:
            self._parked.append(True)
            if len(self._items) < ITEMS_AHEAD:
                self._unpark()

    def close(self) -> None:
        """If a worker is inside the generator, it closes that on its way out."""
        self.closed = True
        if self._in_use.acquire(blocking=False):
            try:
                self._generator.close()
                self._error = None
            finally:
                self._in_use.release()

    def _read(self, deadline: float) -> bool:
        """Whether the input has ended."""
        try:
            while len(self._items) < ITEMS_AHEAD and not (self.closed or self._scope.cancelled):
                self._items.append(next(self._generator))
                if self._awaited:
                    self._item_available.ring()
                if clock() > deadline:
                    break
        except StopIteration:
            return True
        except BaseException as error:
            self._error = error
            return True
        return False

    def _wait(self) -> None:
        self._awaited = True
        while not self._items and not self.done:
            self._scope.check()
            self._item_available.wait()
        self._awaited = False
        self._count_time()
        if not self._items:
            self._scope.check()  # A worker that closed it has let go of its error.
            raise StopIteration if self._error is None else self._error

    def _unpark(self) -> None:
        try:
            self._parked.pop()
        except IndexError:
            return
        self._turns.put(self)

    def _count_time(self) -> None:
        while self._times:
            seconds, cpu = self._times.popleft()
            self._scope.meter.work += seconds
            self._scope.meter.cpu += cpu


class InputReaders(Generic[T]):
    """The workers of one scope. As they end, they close every input that is still open."""

    def __init__(self, scope: Scope, subject: object) -> None:
        self._scope = scope
        self._subject = subject
        self._turns: ThreadPool[BufferedInput[T]] = ThreadPool(scope, f"{scope.meter.name} worker")
        self._item_available = Wakeup("item")
        self._open: set[BufferedInput[T]] = set()
        scope.on_cancel(self._item_available.ring)

    def add(self, generator: Generator[T, None, None]) -> BufferedInput[T]:
        """Begins to read `generator`."""
        if not self._turns.size:
            sharing.wait_for_cancelled_readers(self._scope, self._subject)
        if self._turns.size < self._scope.meter.workers:
            self._turns.add_thread(self._work)
        buffered = BufferedInput(self._scope, generator, self._turns, self._item_available)
        self._open -= {each for each in self._open.copy() if each.done or each.closed}
        self._open.add(buffered)
        self._turns.put(buffered)
        return buffered

    def _work(self) -> None:
        with sharing.visiting(self._scope, self._subject):
            self._turns.serve(BufferedInput.take_turn)
            for buffered in self._open.copy():
                buffered.close()
            self._open.clear()
