"""Starts threads under the caller's settings, and keeps them out of the way of exit and fork."""

import atexit
import contextlib
import contextvars
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import jax

from prefetch import _interpreter
from prefetch._runtime.wakeup import awaited_by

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
        """If a stage of another stream dropped this one, that stream waits for our threads too."""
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


def _forked() -> None:
    global process
    process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
