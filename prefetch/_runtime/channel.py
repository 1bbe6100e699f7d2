"""The one bounded buffer between two threads."""

import collections
import contextlib
from typing import Generic, Self, TypeVar

from prefetch._interpreter import clear_our_frames
from prefetch._runtime import threads
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._runtime.threads import Wakeup
from prefetch._state.cursor import Pair, Pairs

T = TypeVar("T")


class Channel(Generic[T]):
    """A queue that a producer thread fills, at most `size` items ahead of one consumer.

    It is a class because a timeout or Ctrl-C would end a generator. A full channel wakes the
    producer once there is room for `burst` items.

    Attributes:
        error: What the input raised, once `wait` has returned False.
    """

    def __init__(
        self, scope: Scope, size: int, timeout: float | None = None, *, burst: int = 1
    ) -> None:
        self.items: collections.deque[Pair[T]] = collections.deque()
        self.error: BaseException | None = None
        self._scope = scope
        self._meter = scope.meter
        self._timeout = timeout
        self._done = False
        self._stalls: list[str] = []  # The latest timeout upstream since the last item, if any.
        self._item_available = Wakeup("item")
        self._space_available = Wakeup("space")
        self._space_rings = self._space_available.rings
        self.resize(size, burst)
        scope.on_cancel(self._item_available.ring)
        scope.on_cancel(self._space_available.ring)
        scope.on_input_stall = self.stall

    def resize(self, size: int, burst: int = 1) -> None:
        self.size = size
        self._wake_at = size - burst
        self._space_available.ring()

    def feed(self, pairs: Pairs[T], thread_name: str | None = None) -> Self:
        """Starts the thread."""
        name = thread_name or f"prefetch: {self._meter.inputs[0].name}"
        self._scope.read_inputs_on_thread(name, lambda: self._produce(pairs))
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Pair[T]:
        if not self.items and not self.wait():
            raise StopIteration if self.error is None else self.error
        pair = self.items.popleft()
        self.taken()
        return pair

    def wait(self) -> bool:
        """Waits for an item. False if there will be no more."""
        began = clock()
        was_empty = not self.items
        while not self.items:
            self._scope.check()
            if self._done:
                return bool(self.items)
            if self._stalls:
                with contextlib.suppress(IndexError):  # The producer has just cleared it.
                    self._scope.stall(self._stalls.pop())
            self._space_available.ring()  # In case Ctrl-C came between taking an item and `taken`.
            if self._timeout is None:
                self._item_available.wait()
            elif (left := began + self._timeout - clock()) > 0:
                self._item_available.wait(left)
            else:
                self._scope.stall(self._timed_out())
                began = clock()
        self._meter.fill -= was_empty  # `taken` will count the item that had to be waited for.
        return True

    def taken(self) -> None:
        """To be called after each item is removed from `items`."""
        left = len(self.items)
        meter = self._meter
        meter.takes += 1
        meter.fill += left + 1
        if left <= self._wake_at and self._space_rings.empty():  # Inlined `Wakeup.ring()`.
            self._space_rings.put(None)

    def stall(self, message: str) -> None:
        self._stalls[:] = [message]
        self._item_available.ring()

    def close(self) -> None:
        self.items.clear()
        self.error = None

    def _produce(self, pairs: Pairs[T]) -> None:
        items = self.items
        stalls = self._stalls
        item_rings = self._item_available.rings
        try:
            for pair in pairs:
                if stalls:
                    stalls.clear()
                items.append(pair)
                if item_rings.empty():  # Inlined `Wakeup.ring()`.
                    item_rings.put(None)
                while len(items) >= self.size:
                    if self._scope.cancelled:
                        self._scope.cancel()  # Cancellation may not have reached the input yet.
                        break
                    self._space_available.wait()
        except BaseException as error:
            # The error and our frames form a cycle, which would leak if nobody reads this far.
            clear_our_frames(error.__traceback__)
            if self._scope.cancelled:
                return
            self.error = error
            if self._scope.cancelled:  # `close` may be over, and the error holds frames.
                self.error = None
                return
        self._done = True
        self._item_available.ring()

    def _timed_out(self) -> str:
        return (
            f"{self._meter.name} has waited {self._timeout:g} s for an item from "
            f"{self._meter.deepest_busy().name}. Fix what is stuck, or raise the timeout."
            + threads.stacks(self._scope.context.threads.stuck())
        )
