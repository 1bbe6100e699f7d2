"""The caller's end of a stream. No thread refers to it, so dropping it can stop them all."""

import collections
import contextlib
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from absl import logging

from prefetch._runtime import threads
from prefetch._runtime.epochs import Position
from prefetch._runtime.meter import clock
from prefetch._runtime.on_demand import OnDemand
from prefetch._runtime.report import Report, Stopwatch
from prefetch._runtime.scope import Cancelled, Scope
from prefetch._runtime.stage import Pair, Stage

T_co = TypeVar("T_co", covariant=True)

_CLOSE_SECONDS = 1.5
_END_SECONDS = 0.25  # Less, since the caller is waiting to hear of the end or the error.


class Reader(Generic[T_co]):
    """Hands out the items of a stage, to any number of threads."""

    _process: object = None  # The process that started it.

    def __init__(self, stage: Stage, position: Position) -> None:
        self._position = position
        self._scope = Scope(Stage("caller", lambda *_: iter(()), (stage,)))
        self._watch = Stopwatch(self._scope.meter.inputs[0])
        self._lock: Any = threading.RLock()  # Not for re-entry, but because it knows its owner.
        self._front: Any = None  # A `Channel` or an `OnDemand`, while the stream runs.
        self._items: collections.deque[Pair] = collections.deque()
        self._delivered = 0
        self._closed = False
        self._error: BaseException | None = None
        self._traceback: TracebackType | None = None
        self._exhausted = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        if self._process is not threads.process:
            self._claim()
        pair, position, lock = None, self._position, self._lock
        try:
            lock.acquire()
            items, before = self._items, position.cursor
            if not items or self._closed:
                items = self._fill(consuming=True)
            # Python raises KeyboardInterrupt only at calls and loops: there is none here.
            pair = items[0]
            del items[0]
            position.cursor = pair[1]
            self._delivered += 1
            self._front.taken()
            lock.release()
        except BaseException:
            if pair is not None:  # Ctrl-C came on the way out, so the caller never got it.
                position.cursor = before
                self._delivered -= 1
                items.appendleft(pair)
            self._unlock()
            raise
        if self._closed:
            self._release()
        return pair[0]  # type: ignore[no-any-return]

    def peek(self) -> T_co:
        """Returns the next item without consuming it, or raises what `next()` would."""
        return self._locked(lambda: self._fill(consuming=False)[0][0])  # type: ignore[no-any-return]

    def start(self) -> Self:
        """Begins to fill the buffers now, say during compilation. Returns the stream."""
        if self._front is None:
            self._locked(self._open)
        return self

    def close(self) -> None:
        """Stops the threads and lets go of the source. After this, `next()` ends.

        It is safe twice and from any thread, and returns within 2 seconds even if the source is
        stuck. A source that you still hold stays usable, less what was read ahead.
        """
        again = self._closed
        if self._stop() and (left := self._scope.crew.join(_CLOSE_SECONDS)) and not again:
            logging.warning(
                "prefetch: close() left %d thread(s) behind. Each will end when the call that it "
                "is stuck in returns.%s",
                len(left),
                threads.stacks(left),
            )

    def report(self) -> Report:
        """Says where the time has gone so far. Safe at any time, from any thread."""
        return self._watch.report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Cancels without waiting."""
        if self._process is not None and self._stop():
            self._scope.crew.orphan()

    def _claim(self) -> None:
        if self._process not in (None, threads.process):
            raise RuntimeError(
                "This stream was started before a fork, and its threads and position belong to "
                "the parent process. Make a new stream in the child, or use the 'spawn' method."
            )
        self._process = threads.process

    def _locked(self, action: Callable[[], Any]) -> Any:
        """`__next__` does the same, written out for speed."""
        if self._process is not threads.process:
            self._claim()
        try:
            self._lock.acquire()
            return action()
        finally:
            self._unlock()

    def _unlock(self) -> None:
        # Ctrl-C can land just after the lock is taken, and from Python 3.14 `with` is no guard.
        if self._lock._is_owned():
            self._lock.release()
        if self._closed:
            self._release()

    def _open(self) -> None:
        if self._front is not None or self._scope.cancelled:
            return
        settings, last = self._scope.crew.settings, self._watch.meter
        buffered = last.buffer and not last.workers  # Then its pairs are a `Channel`.
        opener = self._scope.open_unmetered if buffered else self._scope.open
        try:
            pairs = settings.variables.run(settings.call, opener, self._position.cursor)
            self._front = pairs if buffered else OnDemand(pairs, settings)
        except Cancelled:
            pass
        except BaseException as error:
            self._finish(error)

    def _fill(self, consuming: bool) -> collections.deque[Pair]:
        """The items, once there is one. Otherwise raises the end, or the error."""
        if self._front is None:
            self._open()
        front, watch = self._front, self._watch
        if watch.since:
            raise RuntimeError("This stream is being read from inside a read of its own.")
        if front is not None and not self._closed:
            if self._items is not front.items and self._delivered:
                # Start-up lasts until now: the first item, and the compile that followed it.
                watch.start()
                self._items = front.items
            began = clock()
            try:
                watch.since = began
                if front.wait():
                    return front.items  # type: ignore[no-any-return]
            except Cancelled:
                raise StopIteration if self._closed else threads.exiting() from None
            finally:
                watch.since = 0.0
                watch.waited += clock() - began
            self._finish(front.error)
        if self._error is not None and not self._closed:
            raise self._error.with_traceback(self._traceback)
        if not self._closed and not self._exhausted:
            raise threads.exiting()
        if consuming and not self._closed:
            self._position.ended = True
        raise StopIteration

    def _finish(self, error: BaseException | None) -> None:
        self._error, self._traceback = error, getattr(error, "__traceback__", None)
        self._exhausted = error is None
        self._unwind()
        self._scope.crew.join(_END_SECONDS)
        # The traceback outlives the run, and our frames in it hold items and the source.
        for frame, _ in traceback.walk_tb(self._traceback):
            if threads.is_ours(frame):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()

    def _cancel(self) -> None:
        self._closed = True
        self._scope.cancel()

    def _stop(self) -> bool:
        """Cancels without waiting. False in a forked child, which has nothing to stop."""
        if self._process not in (None, threads.process):
            return False
        self._cancel()
        self._release()
        return True

    def _release(self) -> None:
        # If a reader has the lock, it may be inside the generators. It comes here on its way out.
        if not self._lock._is_owned() and self._lock.acquire(blocking=False):
            try:
                self._error = self._traceback = None
                self._unwind()
            finally:
                self._lock.release()

    def _unwind(self) -> None:
        front, self._front = self._front, None
        self._watch.stop()
        self._scope.crew.settings.variables.run(self._scope.close)
        if front is not None:
            front.items.clear()
