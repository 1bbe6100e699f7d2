"""Starts threads, waits for them, and keeps them out of the way of exit and fork."""

import atexit
import contextvars
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType

from prefetch._runtime.settings import Settings

Bell = queue.SimpleQueue[None]

_EXIT_SECONDS = 2.0

# Replaced in a forked child, which inherits our objects but none of their threads.
process = object()

_current_crew: contextvars.ContextVar[Callable[[], "Crew | None"]]
_current_crew = contextvars.ContextVar("prefetch_crew", default=lambda: None)


def ring(bell: Bell) -> None:
    """Wakes the one thread that waits in `while not condition: bell.get()`.

    A ring that comes early is kept, and one too many costs a turn of that loop. Ringing takes no
    lock, so it is safe in `__del__` and in signal handlers.
    """
    if bell.empty():
        bell.put(None)


class Thread(threading.Thread):
    stop: "weakref.WeakMethod[Callable[[], None]]"


class Crew:
    """The threads of one stream, which all run under the settings that it was made with."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop = weakref.WeakMethod(stop)
        self.settings = Settings()
        self.settings.variables.run(_current_crew.set, weakref.ref(self))
        self._threads: set[Thread] = set()
        self._adopted: set[Crew] = set()

    def spawn(self, name: str, target: Callable[[], None]) -> None:
        # A daemon, since a stalled source must not keep the process alive.
        arguments = (self.settings.call, target)
        thread = Thread(None, self.settings.variables.copy().run, name, arguments, daemon=True)
        thread.stop = self._stop
        thread.start()
        self._threads -= {done for done in self._threads.copy() if not done.is_alive()}
        self._threads.add(thread)

    def orphan(self) -> None:
        """If a stage of another stream dropped this one, that stream waits for our threads too."""
        if (owner := _current_crew.get()()) and owner is not self:
            owner._adopted -= {crew for crew in owner._adopted.copy() if not crew.alive()}
            owner._adopted.add(self)

    def alive(self) -> list[Thread]:
        own = [thread for thread in self._threads.copy() if thread.is_alive()]
        return own + [thread for crew in self._adopted.copy() for thread in crew.alive()]

    def join(self, seconds: float) -> list[Thread]:
        """Waits for the threads to end, and returns those that have not."""
        return _join(self.alive, seconds)

    def stuck(self) -> list[Thread]:
        """Our threads that are not waiting for each other, or else those of a nested stream."""
        frames = _other_frames()
        for threads in (self.alive(), _all()):
            if busy := [t for t in threads if not _is_waiting(frames.get(t.ident or 0))]:
                return busy
        return self.alive()


def in_background() -> bool:
    return isinstance(threading.current_thread(), Thread)


def exiting() -> BaseException:
    """For whoever reads a stream that exit has stopped. It ends another thread quietly."""
    if threading.current_thread() is not threading.main_thread():
        return SystemExit()
    return RuntimeError("The interpreter is exiting, so this stream's threads have been stopped.")


def stacks(threads: list[Thread], most: int = 4) -> str:
    """Where each thread is, from the last of our own frames on."""
    frames, text = _other_frames(), ""
    for thread in threads[:most]:
        if frame := frames.get(thread.ident or 0):
            depth = next(
                (i for i, (f, _) in enumerate(traceback.walk_stack(frame)) if is_ours(f)), 0
            )
            text += f"\nThread {thread.name!r} is at:\n"
            text += "".join(traceback.format_stack(frame, limit=depth + 1))
    return text + (f"... and {len(threads) - most} more." if threads[most:] else "")


def _other_frames() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # A frame that holds itself keeps all its callers alive.
    return frames


def is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("prefetch._"))


def _is_waiting(frame: FrameType | None) -> bool:
    return frame is None or frame.f_code.co_qualname in {
        "Channel.wait",
        "Channel._rest",
        "_Pool._await",
        "_Pool._work",
    }


def _all() -> list[Thread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, Thread)]


def _join(alive: Callable[[], list[Thread]], seconds: float) -> list[Thread]:
    deadline, current = time.monotonic() + seconds, threading.current_thread()
    while left := [thread for thread in alive() if thread is not current and thread.is_alive()]:
        if (remaining := deadline - time.monotonic()) <= 0:
            break
        left[0].join(remaining)
    return left


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside JAX when the interpreter goes down aborts the process."""

    def stopped() -> list[Thread]:
        threads = _all()
        for thread in threads:
            if stop := thread.stop():
                stop()
        return threads

    _join(stopped, _EXIT_SECONDS)


def _forked() -> None:
    global process
    process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
