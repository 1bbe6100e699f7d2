"""How one of our threads sleeps until another has something for it."""

import enum
import os
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# A signal does not end a wait if it lands just before it, on another thread, or on Windows. Its
# handler runs only when the main thread wakes, so that thread never sleeps for longer than this.
SIGNAL_SECONDS = 0.1


class Awaited(enum.Enum):
    ITEM = enum.auto()
    SPACE = enum.auto()
    WORK = enum.auto()
    TURN = enum.auto()


# What each sleeping thread is waiting for, by its ident.
_sleepers: dict[int, Awaited] = {}

_main_ident = threading.main_thread().ident


def awaited_by(thread: threading.Thread) -> Awaited | None:
    """What `thread` is asleep for, or None if it is not waiting for another of ours."""
    return _sleepers.get(thread.ident or 0)


class Waiting:
    """Marks the thread that enters it as asleep."""

    def __init__(self, awaited: Awaited) -> None:
        self._awaited = awaited

    def __enter__(self) -> None:
        _sleepers[threading.get_ident()] = self._awaited

    def __exit__(self, *_: object) -> None:
        _sleepers.pop(threading.get_ident(), None)


class Wakeup:
    """Wakes the one thread that waits in `while not condition: wakeup.wait(...)`.

    A ring that comes early is kept, and one too many costs a turn of that loop. It carries nothing,
    so an interrupted wait loses nothing. Ringing takes no lock, so it is safe in `__del__` and in
    signal handlers.

    Attributes:
        rings: Not a base class, since Python calls the methods of a subclass at half the speed.
    """

    def __init__(self, awaited: Awaited) -> None:
        self.rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._awaited = awaited

    def ring(self) -> None:
        if self.rings.empty():
            self.rings.put(None)

    def wait(self, seconds: float | None = None) -> None:
        ident = threading.get_ident()
        if ident == _main_ident and (seconds is None or seconds > SIGNAL_SECONDS):
            seconds = SIGNAL_SECONDS
        try:  # `Waiting`, written out: a small buffer comes here for every few items.
            _sleepers[ident] = self._awaited
            self.rings.get(True, seconds)
        except queue.Empty:
            pass
        finally:
            _sleepers.pop(ident, None)


def wait_for_turn(lock: "threading.RLock") -> None:
    """Takes a lock whose holder may be stuck for good."""
    with Waiting(Awaited.TURN):
        while not lock.acquire(timeout=SIGNAL_SECONDS):
            pass


def in_turn(lock: "threading.RLock", action: Callable[[], T]) -> T:
    """Calls `action` under `lock`.

    Ctrl-C can land as any function starts or any call returns, and from Python 3.14 `with` is no
    guard. So the lock is taken inside the `try`, and its release is the first call after it.
    """
    try:
        if not lock.acquire(False):
            wait_for_turn(lock)
        return action()
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # It was never taken.
            pass


def _forked() -> None:
    global _main_ident
    _main_ident = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
