"""What worker processes import in the tests. It leaves out JAX and pytest, to start quickly."""

import ctypes
import os
import pathlib
import resource
import signal
import sys
import time
import weakref

import numpy as np

LIMIT = 60
READERS = weakref.WeakSet()


class Computed:
    """Record `i` is `fn(i)`."""

    def __init__(self, n, fn):
        self.n = n
        self.fn = fn

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return self.fn(i)


def image(i, side=100):
    """Large enough for shared memory."""
    return {"x": np.full((side, side), i, np.float32), "i": i}


def pid(_):
    return os.getpid()


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def hang(folder, hold_gil=False):
    """Leaves a file named for this process, and never returns."""
    pathlib.Path(folder, str(os.getpid())).touch()
    for _ in range(100):  # A signal ends a sleep.
        (ctypes.PyDLL if hold_gil else ctypes.CDLL)(None).sleep(LIMIT)


def meet(folder, count):
    """Returns once that many processes have called it."""
    pathlib.Path(folder, str(os.getpid())).touch()
    deadline = time.monotonic() + LIMIT
    while len(os.listdir(folder)) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return os.getpid()


def origin(_):
    """The template that this worker descends from, if the system has one."""
    return os.getppid() if sys.platform == "linux" else os.getpid()
