"""What the tests share."""

import collections
import contextlib
import gc
import json
import os
import pathlib
import subprocess
import sys
import textwrap
import threading
import time

import jax
import numpy as np

from prefetch._runtime import threads
from prefetch._runtime.reader import reader_of
from prefetch._runtime.threads import awaited_by

ROOT = pathlib.Path(__file__).parent.parent
DEVICES = jax.device_count()
LIMIT = 60  # Seconds for something that should be immediate, on a machine that may be busy.


class Boom(Exception):
    pass


class Gate:
    """Holds a thread in `block` until `open` is called."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def block(self, value=None):
        self._reached.set()
        assert self._open.wait(LIMIT)
        return value

    def wait_until_reached(self):
        assert self._reached.wait(LIMIT)

    def open(self):
        self._open.set()


class Tracked:
    """A generator factory that records what happens to it."""

    def __init__(self, n, fail_at=None, error=None, make=lambda i: i):
        self.n, self.fail_at, self.make = n, fail_at, make
        self.error = Boom("on purpose") if error is None else error
        self.made = self.opened = self.finished = 0
        self.threads = set()

    def __call__(self):
        self.opened += 1
        try:
            for i in range(self.n + 1):
                self.threads.add(threading.current_thread())
                if i == self.fail_at:
                    raise self.error
                if i < self.n:
                    self.made += 1
                    yield self.make(i)
        finally:
            self.threads.add(threading.current_thread())
            self.finished += 1


def our_threads():
    return [thread for thread in threading.enumerate() if isinstance(thread, threads.Thread)]


_started = collections.deque()


def start_and_remember(thread):
    """A thread leaves `threading.enumerate` before it has freed all that it made."""
    threading.Thread.start(thread)
    _started.append(thread)


def assert_threads_end():
    deadline = time.monotonic() + LIMIT / 2
    while (left := _unfinished_threads()) and time.monotonic() < deadline:
        # In short waits: free-threaded Python frees what this thread made only while it is awake.
        with contextlib.suppress(RuntimeError):
            left[0].join(0.05)
    assert our_threads() == []


def _unfinished_threads():
    listed = our_threads()
    while _started and not _started[0].is_alive():
        _started.popleft()
    return listed or list(_started.copy())


def wait_until(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_waiting_for_an_item(thread):
    return awaited_by(thread) == "item"


def is_waiting_for_its_turn(thread):
    return awaited_by(thread) == "turn"


def wait_until_resting():
    """Until a producer has found its buffer full."""
    wait_until(lambda: "space" in map(awaited_by, our_threads()))


def buffer_of(stream):
    return reader_of(stream).front


def wait_until_full(stream):
    """Until the last buffer is full, so that its thread can do no more."""
    wait_until(lambda: len(buffer_of(stream).items) == buffer_of(stream).size)
    wait_until_resting()


@contextlib.contextmanager
def no_gc():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def plain(tree):
    """Arrays as lists, so that `==` compares batches."""
    return jax.tree.map(lambda x: np.asarray(x).tolist() if hasattr(x, "shape") else x, tree)


def read(stream, n=None):
    return [plain(item) for item in (stream if n is None else (next(stream) for _ in range(n)))]


def via_json(state):
    return json.loads(json.dumps(state))


def aligned(shape, dtype=np.float32, offset=0):
    """Zeros at a multiple of 64 bytes, which JAX on CPU uses without a copy, plus `offset`."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 128, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64 + offset)


def mesh(shape=(DEVICES,), names=("data",)):
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(shape), names)


def environment(devices=DEVICES):
    flags = f"--xla_force_host_platform_device_count={devices}"
    return {**os.environ, "PYTHONPATH": str(ROOT), "XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}


def python(*arguments, devices=DEVICES, check=True, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=170, cwd=cwd, env=environment(devices)
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def started(*arguments, **options):
    """A Python process, which is killed if the test leaves it running."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment(), **pipes, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def script(code, **options):
    return python("-c", textwrap.dedent(code), **options)
