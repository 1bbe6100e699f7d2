"""How our threads start under the caller's settings, sleep, wake, and meet exit and fork."""

import atexit
import contextlib
import contextvars
import os
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, TypeVar

import jax

from prefetch import _interpreter

T = TypeVar("T")

# Not `transfer_guard`: it is meant for the step, and our threads exist to transfer.
_NAMES = (
    "default_device",
    "enable_x64",
    "default_prng_impl",
    "threefry_partitionable",
    "legacy_prng_key",
    "default_matmul_precision",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
)


_EXIT_SECONDS = 2.0
_MOST_STACKS = 4

# Replaced in a forked child, which inherits our objects but none of their threads.
process = object()

_current_group: contextvars.ContextVar[Callable[[], "ThreadGroup | None"]]
_current_group = contextvars.ContextVar("prefetch_threads", default=lambda: None)

# A signal does not end a wait if it lands just before it, on another thread, or on Windows. Its
# handler runs only when the main thread wakes, so that thread never sleeps for longer than this.
SIGNAL_SECONDS = 0.1


class Settings:
    """The context of the thread that makes it, at that moment."""

    def __init__(self) -> None:
        self.variables = contextvars.copy_context()
        self._values = _current()

    def differences(self) -> dict[str, Any]:
        """JAX's saved settings that do not hold on this thread."""
        now = _current()
        return {
            name: value for name, value in self._values.items() if now.get(name, value) != value
        }

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        """Calls `fn` under JAX's saved settings."""
        with contextlib.ExitStack() as stack:
            for name, value in self.differences().items():
                stack.enter_context(getattr(jax, name)(value))
            return fn(*args)


def _current() -> dict[str, Any]:
    """Each setting's value, by the name of its context manager."""
    values = {name: getattr(jax.config, f"jax_{name}") for name in _NAMES if hasattr(jax, name)}
    with contextlib.suppress(ValueError):  # There is no mesh to read inside `jit`.
        values["set_mesh"] = jax.sharding.get_mesh()
    return values


class Thread(threading.Thread):
    stop: Callable[[], Callable[[], None] | None]  # A weak reference.
    stands_for: Callable[[], str] | None = None  # The stacks of the processes that it drives.


class ThreadGroup:
    """The threads of one stream, which all run under the settings that it was made with."""

    def __init__(self) -> None:
        self.settings = Settings()
        self.settings.variables.run(_current_group.set, weakref.ref(self))
        self._stop: Callable[[], Callable[[], None] | None] = lambda: None
        self._threads: set[Thread] = set()
        self._adopted: set[ThreadGroup] = set()

    def stop_with(self, method: Callable[[], None]) -> None:
        """Names what the exit of the interpreter calls to make these threads end."""
        self._stop = weakref.WeakMethod(method)

    def spawn(
        self, name: str, target: Callable[[], None], stands_for: Callable[[], str] | None = None
    ) -> None:
        thread = Thread(
            target=self.settings.variables.copy().run,
            args=(self.settings.call, target),
            name=name,
            daemon=True,  # A stalled source must not keep the process alive.
        )
        thread.stop = self._stop
        thread.stands_for = stands_for
        thread.start()
        self._threads -= {done for done in self._threads.copy() if not done.is_alive()}
        self._threads.add(thread)

    def transfer_to_parent(self) -> None:
        """If an outer stream has dropped this stream, makes it wait for these threads too."""
        parent = _current_group.get()()
        if parent is not None and parent is not self:
            parent._adopted -= {group for group in parent._adopted.copy() if not group.alive()}
            parent._adopted.add(self)

    def alive(self) -> list[Thread]:
        seen: set[Thread] = set()
        own = []
        while new := self._threads.copy() - seen:  # One may start another just before it ends.
            seen |= new
            own += [thread for thread in new if thread.is_alive()]
        return own + [thread for group in self._adopted.copy() for thread in group.alive()]

    def join(self, seconds: float) -> list[Thread]:
        """Waits for the threads to end, and returns those that have not."""
        return _join(self.alive, seconds)

    def stuck(self) -> list[Thread]:
        """Our threads that are not waiting for each other, or else those of a nested stream."""
        for threads in (self.alive(), _all()):
            others = [thread for thread in threads if thread is not threading.current_thread()]
            busy = [thread for thread in others if awaited_by(thread) is None]
            if busy:
                return busy
        return self.alive()


def in_background() -> bool:
    return isinstance(threading.current_thread(), Thread)


def exiting() -> BaseException:
    """For whoever reads a stream that exit has stopped. It ends another thread quietly."""
    if threading.current_thread() is not threading.main_thread():
        return SystemExit()
    return RuntimeError("The interpreter is exiting, so this stream's threads have been stopped.")


def stacks(threads: list[Thread]) -> str:
    """Where each thread is, from the last of our own frames on."""
    frames = _interpreter.frames_of_threads(but_for=threading.get_ident())
    text = ""
    for thread in threads[:_MOST_STACKS]:
        frame = frames.get(thread.ident or 0)
        if thread.stands_for is not None:
            text += thread.stands_for()
        elif frame is not None:
            text += f"\nThread {thread.name!r} is at:\n"
            text += "".join(traceback.format_stack(frame, limit=_foreign_frames(frame) + 1))
    if len(threads) > _MOST_STACKS:
        text += f"... and {len(threads) - _MOST_STACKS} more."
    return text


def _foreign_frames(innermost: FrameType) -> int:
    for depth, (frame, _) in enumerate(traceback.walk_stack(innermost)):
        if _interpreter.is_ours(frame):
            return depth
    return 0


def _all() -> list[Thread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, Thread)]


def _join(alive: Callable[[], list[Thread]], seconds: float) -> list[Thread]:
    deadline = time.monotonic() + seconds
    current = threading.current_thread()
    while True:
        left = [thread for thread in alive() if thread is not current]
        remaining = deadline - time.monotonic()
        if not left or remaining <= 0:
            return left
        left[0].join(remaining)


@atexit.register
def stop_all() -> None:
    """A daemon thread that is inside JAX when the interpreter goes down aborts the process."""

    def stopped() -> list[Thread]:
        threads = _all()
        for thread in threads:
            stop = thread.stop()
            if stop is not None:
                stop()
        return [thread for thread in threads if thread.is_alive()]

    _join(stopped, _EXIT_SECONDS)


Awaited = Literal["item", "space", "work", "turn"]

# What each sleeping thread is waiting for, by its ident.
_sleepers: dict[int, Awaited] = {}

_main_ident = threading.main_thread().ident


def awaited_by(thread: threading.Thread) -> Awaited | None:
    """What `thread` is asleep for, or None if it is not waiting for one of our threads."""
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
    with Waiting("turn"):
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
    global process, _main_ident
    process = object()
    _main_ident = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
