"""The caller's end of a stream. No thread refers to it, so dropping it stops every thread."""

import collections
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from absl import logging

from prefetch import _interpreter
from prefetch._errors import add_note
from prefetch._memory.memory import ForwardingMemory
from prefetch._runtime import threads
from prefetch._runtime.channel import Channel
from prefetch._runtime.leftovers import Leftovers, TakenOver
from prefetch._runtime.meter import Opened, Stopwatch, clock
from prefetch._runtime.scope import Cancelled, Ending, Scope
from prefetch._runtime.threads import Settings, in_turn, wait_for_turn
from prefetch._runtime.traits import Output
from prefetch._state.cursor import Pair, Pairs, Position

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

CLOSE_SECONDS = 1.5
_END_SECONDS = 0.25  # Less, since the caller is waiting to hear of the end or the error.
_HAS_FAILED = (
    "This stream has failed, and raises the same error on every next(). To skip bad records and go "
    "on, pass max_errors to the DataLoader or the stage that raised it."
)


class OnDemand(Generic[T]):
    """Stands in for a `Channel`: `wait` makes the item, rather than wait for it."""

    def __init__(self, pairs: Pairs[T], settings: Settings) -> None:
        self.items: collections.deque[Pair[T]] = collections.deque()
        self.error: BaseException | None = None
        self._in_context = settings.variables.run
        self._next: Callable[[], Pair[T]] = pairs.__next__
        # Comparing JAX's settings takes longer than a cheap stage does, so it is done once.
        if settings.differences():
            self._next = partial(settings.call, self._next)

    def wait(self) -> bool:
        try:
            if not self.items:
                self.items.append(self._in_context(self._next))
        except StopIteration:
            pass
        except BaseException as error:  # The error has ended every generator on its way.
            self.error = error
        if isinstance(self.error, Cancelled):
            raise Cancelled
        return bool(self.items) and self.error is None

    def taken(self) -> None:
        pass


class Reader(Generic[T]):
    """Hands out the items of the one input of `scope`, to any number of threads.

    Attributes:
        output: The traits of the items, without their count.
        front: Where the items come from, while the stream runs.
        error: What the stream has failed with.
        memory: Where its last stages write their arrays.
    """

    _process: object = None  # The process that started it.

    def __init__(self, scope: Scope, position: Position, output: Output) -> None:
        self.position = scope.context.position = position
        self.context = scope.context
        self.context.leftovers = Leftovers()
        self.context.reader = weakref.ref(self)
        self.memory = scope.memory = ForwardingMemory()
        self.output = output
        self.stopwatch = Stopwatch(scope.meter.inputs[0])
        self.delivered = 0
        self.closed = False
        self.exhausted = False
        self.error: BaseException | None = None
        self.front: Channel[T] | OnDemand[T] | None = None
        self._scope = scope
        self._threads = scope.context.threads
        self._threads.stop_with(scope.cancel)
        self._lock = threading.RLock()  # Not for re-entry, but because it knows its owner.
        self._items: collections.deque[Pair[T]] = collections.deque()
        self._traceback: TracebackType | None = None
        self._times_raised = 0
        self._once_closed: Callable[[], Exception] = StopIteration

    def as_opened(self) -> Opened:
        return Opened(self.output.share, self.stopwatch.meter)

    def peek(self) -> T:
        return self._locked(self._first)

    def start(self) -> None:
        if self.front is None:
            self._locked(self._open)

    def close(self) -> None:
        """Stops the threads, and waits a little for them."""
        again = self.closed
        if not self._stop():
            return
        left = self._threads.join(CLOSE_SECONDS)
        if left and not again:
            logging.warning(
                "prefetch: close() left %d thread(s) behind. Each will end when the call that it "
                "is stuck in returns.%s",
                len(left),
                threads.stacks(left),
            )

    def cancel(self) -> None:
        """Tells the threads to stop. Any thread may, at any moment."""
        self.closed = self.context.is_stopping = True
        self._scope.cancel()

    def abandon(self) -> None:
        """Stops the threads, and does not wait for them."""
        if self._process is not None and self._stop():
            self._threads.transfer_to_parent()

    __del__ = abandon

    def give_way(self) -> None:
        """Stops, since a newer stream is taking over the iterator and the items read from it."""
        self._once_closed = partial(
            TakenOver,
            "A newer stream has taken over this stream's iterator, and the items that it had read "
            "ahead. Read from the newer one, or wrap the iterator again.",
        )
        self.abandon()

    def _first(self) -> T:
        """A method, since a closure in a traceback's frame would keep this reader alive."""
        return self._fill(consuming=False)[0][0]

    def _claim(self) -> None:
        if self._process not in (None, threads.process):
            raise RuntimeError(
                "This stream was started before a fork, and its threads and position belong to "
                "the parent process. Make a new stream in the child, or use the 'spawn' method."
            )
        self._process = threads.process

    def _locked(self, action: Callable[[], U]) -> U:
        if self._process is not threads.process:
            self._claim()
        try:
            return in_turn(self._lock, action)
        finally:
            if self.closed:
                self._release()

    def _open(self) -> None:
        is_over = self.exhausted or self.error is not None or self._scope.cancelled
        if self.front is not None or is_over:
            return
        settings = self._threads.settings
        buffered = self.stopwatch.meter.is_plain_buffer
        open_last = partial(self._scope.open, self.position.cursor, metered=not buffered)
        try:
            pairs = settings.variables.run(settings.call, open_last)
            self.front = cast(Channel[T], pairs) if buffered else OnDemand(pairs, settings)
        except Cancelled:
            pass
        except BaseException as error:
            self._finish(error)

    def _fill(self, consuming: bool) -> collections.deque[Pair[T]]:
        """The items, once there is one. Otherwise raises the end, or the error."""
        if self.front is None:
            self._open()
        front = self.front
        stopwatch = self.stopwatch
        if stopwatch.since:
            raise RuntimeError("This stream is being read from inside a read of its own.")
        if front is not None and not self.closed:
            if self._items is not front.items and self.delivered:
                # Start-up lasts until now: the first item, and the compile that followed it.
                stopwatch.startup = stopwatch.read()
                self._items = front.items
            began = clock()
            try:
                stopwatch.since = began
                if front.wait():
                    return front.items
            except Cancelled:
                raise self._once_closed() if self.closed else threads.exiting() from None
            finally:
                stopwatch.since = 0.0
                stopwatch.waited += clock() - began
            self._finish(front.error)
        if self.closed:
            raise self._once_closed()
        if self.error is not None:
            self._times_raised += consuming
            if consuming and self._times_raised == 2:
                add_note(self.error, _HAS_FAILED)
                logging.error("prefetch: %s", _HAS_FAILED)  # A loop may be hiding the error.
            raise self.error.with_traceback(self._traceback)
        if not self.exhausted:
            raise threads.exiting()
        if consuming:
            self.position.ended = True
        raise StopIteration

    def _finish(self, error: BaseException | None) -> None:
        self.error = error
        self._traceback = getattr(error, "__traceback__", None)
        self.exhausted = error is None
        self._unwind()
        self._threads.join(_END_SECONDS)
        # The traceback outlives the stream, and our frames in it hold items and the source.
        _interpreter.clear_our_frames(self._traceback)

    def _stop(self) -> bool:
        """Cancels without waiting. False in a forked child, which has nothing to stop."""
        if self._process not in (None, threads.process):
            return False
        try:
            self.cancel()
            self._release()
        except KeyboardInterrupt:  # Nothing calls `__del__` again.
            self._stop()
            raise
        return True

    def _release(self) -> None:
        # A thread that has the lock may be inside the generators, and calls this as it leaves.
        if _interpreter.is_held_here(self._lock):
            return
        try:
            if self._lock.acquire(blocking=False):
                self.error = self._traceback = None
                self._unwind()
        finally:
            try:  # noqa: SIM105 As in `in_turn`.
                self._lock.release()
            except RuntimeError:
                pass

    def _unwind(self) -> None:
        front, self.front = self.front, None
        self.stopwatch.stop()
        self._scope.cancel()
        meters = list(self.stopwatch.meter.walk())
        between = [each for each in meters[:-1] if each.inputs]
        holders = [each for each in between if each.execution.holds or each.execution.buffer]
        is_drained = self.exhausted and all(each.has_ended for each in holders)
        has_placed = any(each.execution.transfers for each in meters)
        # Before the user's clean-up, where Ctrl-C may land: the next stream waits for this.
        self.context.end(Ending(self.error is not None, is_drained, has_placed))
        self._threads.settings.variables.run(self._scope.close)
        if front is not None:
            front.items.clear()


class ReaderHandle(Generic[T_co]):
    """What a `Stream` is to the runtime: the only holder of a reader."""

    _reader: Reader[T_co]

    def __next__(self) -> T_co:
        # This is `Reader._locked`, written out here since each call costs a tenth of a hand-over.
        reader = self._reader
        if reader._process is not threads.process:
            reader._claim()
        pair = None
        position = reader.position
        try:
            if not reader._lock.acquire(False):
                wait_for_turn(reader._lock)
            items = reader._items
            before = position.cursor
            if not items or reader.closed:
                items = reader._fill(consuming=True)
            # Python raises KeyboardInterrupt only at calls and loops: there is none here.
            pair = items[0]
            del items[0]
            position.cursor = pair[1]
            reader.delivered += 1
            reader.front.taken()  # type: ignore[union-attr]
            reader._lock.release()
        except BaseException as error:
            try:
                if pair is not None:  # Ctrl-C came on the way out, so the caller never got it.
                    position.cursor = before
                    reader.delivered -= 1
                    items.appendleft(pair)
            finally:
                try:  # noqa: SIM105
                    reader._lock.release()
                except RuntimeError:
                    pass
            if reader.closed:
                reader._release()
            # A notebook keeps the traceback, which must not keep the stream running.
            _interpreter.clear_our_frames(error.__traceback__)
            self = reader = pair = items = None  # type: ignore[assignment]
            raise
        if reader.closed:
            reader._release()
        return pair[0]


def reader_of(thing: object) -> Reader[Any] | None:
    return thing._reader if isinstance(thing, ReaderHandle) else None
