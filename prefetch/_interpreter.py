"""What the package asks of the interpreter itself, and why."""

import contextlib
import inspect
import sys
import traceback
from types import FrameType, TracebackType
from typing import Any

_probe = [object()]
# What `getrefcount(container[key])` gives if only the container refers to the object. It is
# measured, since it may differ between versions of Python.
ONE_REFERENCE = sys.getrefcount(_probe[0])


def is_shared(box: list[Any]) -> bool:
    """Whether anything but `box` refers to what is in it."""
    return sys.getrefcount(box[0]) > ONE_REFERENCE


def is_held_here(lock: Any) -> bool:
    """Whether this thread holds an `RLock`. A note of our own could miss that, after Ctrl-C."""
    return bool(lock._is_owned())


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def frames_of_threads(but_for: int) -> dict[int, FrameType]:
    """The innermost frame of each, by its ident, to show where a stuck one is."""
    frames = sys._current_frames()
    del frames[but_for]  # A frame that holds itself keeps all its callers alive.
    return frames


def is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("prefetch._"))


def clear_our_frames(trace: TracebackType | None) -> None:
    """Drops the variables of our frames in a traceback, and leaves the user's for a debugger.

    A frame also keeps its callers, which are not in the traceback if the error was caught below.
    """
    for frame, _ in traceback.walk_tb(trace):
        # This stops at a frame that still runs, whose callers only its own thread may look at.
        with contextlib.suppress(RuntimeError):
            while is_ours(frame):
                frame.clear()
                # Clearing a generator's frame would close it.
                if frame.f_back is None or frame.f_back.f_code.co_flags & inspect.CO_GENERATOR:
                    break
                frame = frame.f_back
