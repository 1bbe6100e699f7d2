"""What a process needs in order to be forked into workers. It runs on Linux only.

A fork has none of its parent's threads, shares the position in each of its open files, and repeats
the draws of each of its generators. So a process that has come by any of those is not forked.
"""

import contextlib
import ctypes
import gc
import os
import random
import signal
import stat
import sys
import time
from collections.abc import Iterable

from prefetch._processes import seeds

_BECOME_SUBREAPER = 36
_EXIT_SECONDS = 0.5
_LONG = 1000


def count_open_files() -> int:
    """Sockets and pipes too. Not devices, such as /dev/urandom."""
    count = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own.
            count += not stat.S_ISCHR(os.fstat(int(name)).st_mode)
    return count


def can_fork(most_open_files: int) -> bool:
    return len(os.listdir("/proc/self/task")) == 1 and count_open_files() <= most_open_files


def have_generators(modules: Iterable[str]) -> bool:
    """Whether one of them keeps a random generator, in a variable or in a class."""
    for name in modules:
        values = list(getattr(sys.modules.get(name), "__dict__", {}).values())
        classes = [value for value in values if issubclass(type(value), type)]
        attributes = [value for kind in classes for value in vars(kind).values()]
        if any(map(seeds.is_generator, values + attributes)):
            return True
    return False


def survey_new_objects() -> tuple[list[object], list[object]]:
    """The generators and the long containers among those made since `gc.freeze`."""
    found = [each for each in gc.get_objects() if type(each) is not tuple]
    long = [each for each in found if type(each) in (list, dict, set) and len(each) > _LONG]
    return list(filter(seeds.is_generator, found)), long


def fork() -> int:
    """As `os.fork`, into a process group of its own."""
    gc.freeze()  # Or each fork's collector would write to, and so copy, every page.
    state = random.getstate()
    pid = os.fork()
    with contextlib.suppress(ProcessLookupError):  # Both do it, since either may run first.
        os.setpgid(pid, pid)
    if not pid:
        random.setstate(state)
    return pid


class Reaper:
    """Collects the exit codes of all that descend from the template, once they are orphans."""

    def __init__(self) -> None:
        self._codes: dict[int, int] = {}
        arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
        self.works = ctypes.CDLL(None).prctl(_BECOME_SUBREAPER, *arguments) == 0

    def start(self) -> None:
        signal.signal(signal.SIGCHLD, self._reap)
        self._reap()
        self._codes.clear()

    def stop(self) -> None:
        """Before the user's code runs, which may wait for children of its own."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def exit_code(self, pid: int) -> int | None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while pid not in self._codes and time.monotonic() < deadline:
            time.sleep(0.001)
            self._reap()
        return self._codes.pop(pid, None)

    def _reap(self, *_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
