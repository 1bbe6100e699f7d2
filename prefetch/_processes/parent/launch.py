"""Starts one worker process, talks to it, and ends it.

It is a new interpreter, or a fork of one: never of the user's process, which is unsafe beside JAX's
threads and a GPU. Neither `multiprocessing` nor loky starts it: the first runs the main script
again, and both keep a tracker process and named semaphores that a SIGKILL can leave behind.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from prefetch._processes.wire import lifeline, settings
from prefetch._processes.wire.connection import Connection
from prefetch._processes.wire.protocol import Status

_STACK_SECONDS = 0.025
_STACK_POLLS = 20
_EXIT_SECONDS = 0.5

_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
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
    # Or importing Arrow, as pandas does, would start a thread, and the template could not fork.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}

_running: "weakref.WeakSet[Process]" = weakref.WeakSet()
# Held while descriptors are open but not yet recorded. A child that the program forks closes those
# that are recorded: if it kept a worker's end of a socket, that worker's death would go unseen.
_no_fork = threading.RLock()


def current_settings() -> settings.Settings:
    return settings.capture(_environment())


class Process:
    """It returns at once, so that several start side by side.

    Args:
        fork: Has another process fork this one, with these descriptors, and gives its pid.
    """

    def __init__(self, fork: Callable[[list[int]], int] | None = None) -> None:
        self.is_forked = fork is not None
        self._child: subprocess.Popen[bytes] | None = None
        self._owned = False
        self._ours = contextlib.ExitStack()
        self._theirs = contextlib.ExitStack()
        _running.add(self)
        try:
            with _no_fork:
                descriptors = self._open_descriptors()
                if fork is None:
                    with lifeline.signals_held_back():
                        self._child = _spawn(descriptors)
                    self.pid = self._child.pid
            if fork is not None:
                self.pid = fork(descriptors)
        except BaseException:
            self.disown()
            raise
        with _no_fork:
            self._theirs.close()
        self._owned = True

    def _open_descriptors(self) -> list[int]:
        """Returns the worker's."""
        near, far = socket.socketpair()
        self._ours.enter_context(near).setblocking(False)
        self._theirs.enter_context(far)
        self.connection = Connection(near)
        self._ours.callback(self.connection.close)
        self.status = Status.create()
        self._ours.callback(os.close, self.status.descriptor)
        reading, writing = os.pipe()
        self._theirs.callback(os.close, reading)
        self._ours.callback(os.close, writing)
        return [far.fileno(), self.status.descriptor, reading]

    def is_alive(self) -> bool:
        if not self._owned:
            return False
        if self._child is not None:
            return self._child.poll() is None
        return not self._has_hung_up(0)

    def stack(self) -> str:
        """Where its Python code is now."""
        if not self.status.numbers[Status.REQUEST]:
            return "  its start, importing NumPy.\n"
        text = ""
        with contextlib.suppress(OSError):
            if self.is_alive():
                self.status.clear_text()
                os.kill(self.pid, signal.SIGUSR1)
                for _ in range(_STACK_POLLS):  # On a busy machine it may be slow to begin.
                    time.sleep(_STACK_SECONDS)
                    earlier, text = text, self.status.text()
                    if text and text == earlier:
                        break
                self.status.clear_text()
        return text

    def exit_code(self) -> int | None:
        """None if it has not ended soon. Only the template knows that of a fork."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return None if self._child is None else self._child.wait(_EXIT_SECONDS)
        return None

    def describe_death(self, code: int | None) -> tuple[str, str]:
        """What became of it, and what to add after that sentence."""
        _, fatal, rest = self.status.text().partition("Fatal")
        more = f"\n{fatal}{rest.rstrip()}" if fatal else ""
        if code == -signal.SIGKILL:
            more = " The usual cause is a lack of memory. Use fewer workers, or smaller batches."
        if code is None or code >= 0:
            return "closed its connection" if code is None else f"exited with code {code}", more
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}", more

    def kill(self) -> None:
        """Kills it and whatever it has started, without waiting."""
        # Once it has been waited for, its number may be another's.
        is_there = self.is_alive() if self._child is None else self._child.returncode is None
        if self._owned and is_there:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._owned and self.is_forked:
            self._has_hung_up(_EXIT_SECONDS)
        elif self._owned:
            self.exit_code()
        self.disown()

    def _has_hung_up(self, seconds: float) -> bool:
        descriptor = self.connection.socket.fileno()
        return descriptor < 0 or lifeline.has_hung_up(descriptor, seconds)

    def disown(self) -> None:
        self._owned = False
        with _no_fork:
            self._theirs.close()
            self._ours.close()


def _spawn(descriptors: list[int]) -> "subprocess.Popen[bytes]":
    flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
    flags += [f"-Xutf8={sys.flags.utf8_mode}"]
    flags += [f"-Xint_max_str_digits={sys.get_int_max_str_digits()}"]
    path = [entry for entry in sys.path if isinstance(entry, str)]
    return subprocess.Popen(
        [sys.executable, "-P", *flags, Path(__file__).parents[1] / "worker" / "boot.py"],
        stdin=subprocess.DEVNULL,
        env={**_environment(), "PREFETCH_WORKER": json.dumps([path, descriptors])},
        pass_fds=descriptors,
        process_group=0,  # Ctrl-C is for the parent alone.
    )


def _environment() -> dict[str, str]:
    return {**_DEFAULTS, **os.environ, **dict.fromkeys(_ONE_THREAD, "1"), **_NO_ACCELERATOR}


def _disown_all() -> None:
    """A forked child must neither keep its parent's workers alive nor kill them."""
    for process in list(_running):
        process.disown()
    _no_fork.release()


os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release)
os.register_at_fork(after_in_child=_disown_all)
