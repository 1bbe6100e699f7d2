"""Starts one worker process, talks to it, and ends it.

It is a new interpreter, never a fork, which is unsafe beside JAX's threads and a GPU. Neither
`multiprocessing` nor loky starts it: the first runs the main script again, and both keep a tracker
process and named semaphores that a SIGKILL can leave behind.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import jax

from prefetch._memory.shared_files import Status
from prefetch._processes import boot, torch_worker
from prefetch._processes.connection import Connection
from prefetch._processes.protocol import Context

_SERVER = "prefetch._processes.server"
_STACK_SECONDS = 0.025
_LONGEST_STACK_SECONDS = 0.5
_EXIT_SECONDS = 0.5

_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "PJRT_NPROC",
)
_NO_ACCELERATOR = {
    "JAX_PLATFORMS": "cpu",
    "JAX_PLATFORM_NAME": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "ROCR_VISIBLE_DEVICES": "",
}
_DEFAULTS = {
    # Or `hash("word")`, and the order of a set, would depend on which worker read the record.
    "PYTHONHASHSEED": "0",
    # Or glibc would give each batch's examples back to the system, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
}
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)

_running: "weakref.WeakSet[Process]" = weakref.WeakSet()


def context() -> Context:
    """This thread's, as it is now."""
    try:
        directory = os.getcwd()
    except OSError:
        directory = ""
    jax_settings = {name: getattr(jax.config, name) for name in _JAX_SETTINGS}
    authkey = bytes(multiprocessing.current_process().authkey)
    return Context(
        directory, _path(), _environment(), jax_settings, torch_worker.settings(), authkey
    )


class Process:
    """It returns at once, so that several start side by side."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            near, far = socket.socketpair()
            ours.enter_context(near).setblocking(False)
            theirs.enter_context(far)
            self.connection = Connection(near)
            ours.callback(self.connection.close)
            self.status = Status.create()
            ours.callback(os.close, self.status.descriptor)
            reading, writing = os.pipe()
            theirs.callback(os.close, reading)
            ours.callback(os.close, writing)
            self._child = _spawn([far.fileno(), self.status.descriptor, reading])
            self._descriptors = ours.pop_all()
        self.pid = self._child.pid
        self._owned = True
        _running.add(self)

    def is_alive(self) -> bool:
        return self._owned and self._child.poll() is None

    def stack(self) -> str:
        """Where its Python code is now."""
        if not self.status.numbers[Status.REQUEST]:  # Until then, the signal would kill it.
            return "  its start, importing NumPy.\n"
        with contextlib.suppress(OSError):
            self.status.clear_text()
            self._child.send_signal(signal.SIGUSR1)
            text = self._await_text()
            self.status.clear_text()
            return text
        return ""

    def _await_text(self) -> str:
        """What it writes, once that stops growing. On a busy machine it may be slow to begin."""
        deadline = time.monotonic() + _LONGEST_STACK_SECONDS
        earlier = ""
        while True:
            time.sleep(_STACK_SECONDS)
            text = self.status.text()
            if (text and text == earlier) or time.monotonic() > deadline:
                return text
            earlier = text

    def cause_of_death(self) -> str:
        """For a worker whose socket has closed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        code = self._child.returncode
        if code is None:
            return "closed its connection"
        if code >= 0:
            return f"exited with code {code}"
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"was killed by signal {-code}"

    def last_words(self) -> str:
        """What to add to the news of its death."""
        if self._child.returncode == -signal.SIGKILL:
            return " The usual cause is a lack of memory. Use fewer workers, or smaller batches."
        text = self.status.text()
        return f"\n{text.strip()}" if text.startswith("Fatal") else ""

    def kill(self) -> None:
        """Kills it and whatever it has started, without waiting."""
        # Once it has been waited for, its number may be another's.
        if self._owned and self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._owned:
            with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the kernel.
                self._child.wait(_EXIT_SECONDS)
        self.disown()

    def disown(self) -> None:
        self._owned = False
        self._descriptors.close()


def _spawn(descriptors: list[int]) -> "subprocess.Popen[bytes]":
    launch = {
        "package": str(Path(__file__).parents[1]),
        "module": _SERVER,
        "path": _path(),
        "argv": [str(argument) for argument in sys.argv],
        "descriptors": descriptors,
    }
    optimise = ["-O"] * sys.flags.optimize
    return subprocess.Popen(
        [sys.executable, "-P", *optimise, boot.__file__],
        stdin=subprocess.DEVNULL,
        env={**_environment(), "PREFETCH_WORKER": json.dumps(launch)},
        pass_fds=descriptors,
        process_group=0,  # Ctrl-C is for the parent alone.
    )


def _path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


def _environment() -> dict[str, str]:
    return {**_DEFAULTS, **os.environ, **dict.fromkeys(_ONE_THREAD, "1"), **_NO_ACCELERATOR}


def _disown_all() -> None:
    """A forked child must neither keep its parent's workers alive nor kill them."""
    for process in list(_running):
        process.disown()


os.register_at_fork(after_in_child=_disown_all)
