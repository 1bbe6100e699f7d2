"""The one bounded buffer between two threads."""

import collections
import contextlib
import queue
from functools import partial
from typing import Self

from prefetch._runtime import threads
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Pair, Pairs
from prefetch._runtime.threads import Bell, ring

# A caller who has just taken a batch needs the GIL to launch its step. So a producer that has
# been idle for at least the first of these waits up to the second before it refills.
_SLACK_SECONDS = 0.002
_COURTESY_SECONDS = 0.002


class Channel:
    """Reads pairs on a thread of its own, at most `size` ahead of its one reader.

    It is a class because a timeout or Ctrl-C would end a generator. The items sit in a deque, and
    the threads sleep on bells that carry nothing, so an interrupted wait cannot lose an item.

    A full channel wakes its thread once there is room for `burst` items.

    Attributes:
        error: What the input raised, once `wait` has returned False.
    """

    def __init__(
        self, scope: Scope, size: int, timeout: float | None = None, *, burst: int = 1
    ) -> None:
        self.items: collections.deque[Pair] = collections.deque()
        self.error: BaseException | None = None
        self._scope, self._meter, self._size, self._timeout = scope, scope.meter, size, timeout
        self._refill_at = size - burst
        self._done = False
        self._stalls: list[str] = []  # The latest timeout upstream since the last item, if any.
        self._ready, self._room, self._hungry = Bell(), Bell(), Bell()
        for bell in (self._ready, self._room, self._hungry):
            scope.on_cancel(partial(ring, bell))
        scope.inlet = self

    def feed(self, pairs: Pairs, name: str | None = None, *, courteous: bool = True) -> Self:
        """Starts the thread."""
        name = name or f"prefetch: {self._meter.inputs[0].name}"
        self._scope.lend_inputs(name, lambda: self._produce(pairs, courteous))
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Pair:
        if not self.items and not self.wait():
            raise StopIteration if self.error is None else self.error
        pair = self.items.popleft()
        self.taken()
        return pair

    def wait(self) -> bool:
        """Waits for an item. False if there will be no more."""
        deadline = self._timeout and clock() + self._timeout
        while not self.items:
            self._scope.check()
            if self._done:
                return bool(self.items)
            if self._stalls:
                with contextlib.suppress(IndexError):  # The producer has just cleared it.
                    self._scope.stall(self._stalls.pop())
            ring(self._room)  # In case Ctrl-C came between taking an item and `taken`.
            ring(self._hungry)
            with contextlib.suppress(queue.Empty):
                self._ready.get(timeout=deadline and max(0, deadline - clock()))
            if deadline and self._timeout and clock() >= deadline and not self.items:
                self._scope.stall(self._timed_out())
                deadline = clock() + self._timeout
        return True

    def taken(self) -> None:
        """To be called after each item is removed from `items`."""
        left = len(self.items)
        self._meter.takes += 1
        self._meter.fill += left + 1
        if left <= self._refill_at and self._room.empty():
            self._room.put(None)

    def stall(self, message: str) -> None:
        self._stalls[:] = [message]
        ring(self._ready)

    def close(self) -> None:
        self.items.clear()
        self.error = None

    def _produce(self, pairs: Pairs, courteous: bool) -> None:
        items, size, ready, stalls = self.items, self._size, self._ready, self._stalls
        try:
            for pair in pairs:
                if stalls:
                    stalls.clear()
                items.append(pair)
                if ready.empty():
                    ready.put(None)
                if len(items) >= size:
                    self._rest(courteous)
        except BaseException as error:
            if self._scope.cancelled:
                return
            self.error = error
        self._done = True
        ring(ready)

    def _rest(self, courteous: bool) -> None:
        if not self._hungry.empty():
            self._hungry.get()
        began = clock()
        while len(self.items) >= self._size and not self._scope.cancelled:
            self._room.get()
        if courteous and (idle := clock() - began) > _SLACK_SECONDS and not self._scope.cancelled:
            with contextlib.suppress(queue.Empty):
                self._hungry.get(timeout=min(idle / 2, _COURTESY_SECONDS))

    def _timed_out(self) -> str:
        return (
            f"{self._meter.name} has waited {self._timeout:g} s for an item from "
            f"{self._meter.deepest_busy().name}. Fix what is stuck, or raise the timeout."
            + threads.stacks(self._scope.crew.stuck())
        )
