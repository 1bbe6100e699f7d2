"""What a process needs in order to be forked into workers. It runs on Linux only.

A fork has none of its parent's threads, shares the position in each of its open files, and repeats
the numbers of each of its RNGs. So a process that has come by any of those is not forked. Such
an obstacle is named by a phrase, and the lack of one by "".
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

import numpy as np

from prefetch._processes.wire import modules, protocol, rngs, settings, shipping, views
from prefetch._processes.worker.work_copy import WorkCopy, no_collection

_BECOME_SUBREAPER = 36
_EXIT_SECONDS = 0.5
_LONG = 1000
_MADE_AN_RNG = "made an RNG"


class Template:
    """Its forks inherit it.

    Attributes:
        new_modules: Those that this fork has imported, and the template has not.
    """

    def __init__(self, mirror: settings.Mirror) -> None:
        self.reaper = Reaper()
        self.new_modules = modules.NewModules()
        self._mirror = mirror
        self._open_files = _count_open_files()
        self._searched_at = 0  # How many modules there were at the last search of all objects.
        self._never_freed: list[object] = []

    def import_all(self, parents: settings.Settings, names: Iterable[str]) -> None:
        self.reaper.stop()
        self._mirror.enter(parents)
        modules.import_all(names)

    def prepare(self, request: protocol.Prepare) -> str:
        """Imports, and names any obstacle."""
        self.import_all(request.settings, [*request.shipped, *request.seen_in_workers])
        self._mirror.apply(after_imports=True)
        if not self.reaper.works:
            return "been tried on a system with no subreapers"
        if obstacle := _thread_or_file(self._open_files):
            return obstacle
        if self._has_a_librarys_rng(request.shipped):
            return _MADE_AN_RNG
        self.new_modules = modules.NewModules()
        self.reaper.start()
        return ""

    def load(self, copy: WorkCopy, shipment: shipping.Shipment, descriptor: int) -> str:
        """In a fork, unpickles the copy that all the workers start from, and names any obstacle."""
        open_files = _count_open_files()
        with no_collection():
            new = copy.load(shipment, descriptor)
            if copy.has_made_an_rng:
                return _MADE_AN_RNG
            if obstacle := _thread_or_file(open_files + len(views.mapped_files)):
                return obstacle
            gc.freeze()  # Not before: a worker could not find its frozen files to flush them.
        # A worker that freed a long container would copy all its pages, only to exit.
        self._never_freed = [x for x in new if type(x) in (list, dict, set) and len(x) > _LONG]
        return ""

    def _has_a_librarys_rng(self, shipped: Iterable[str]) -> bool:
        """One of NumPy's counts wherever it is. Libraries keep a `Random` just to name files.

        Those of the program's own modules do not count: a worker gets the parent's.
        """
        own = set(map(id, rngs.of_program()))
        if rngs.of_libraries(tuple(shipped)):
            return True
        if len(sys.modules) == self._searched_at:
            return False
        self._searched_at = len(sys.modules)
        gc.unfreeze()
        everything = gc.get_objects()
        gc.freeze()
        kinds = (np.random.Generator, np.random.RandomState)
        found = rngs.among(each for each in everything if type(each) in kinds)
        return not own.issuperset(map(id, found))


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


def _thread_or_file(most_open_files: int) -> str:
    if len(os.listdir("/proc/self/task")) > 1:
        return "started a thread, as a JAX backend does"
    return "left a file open" if _count_open_files() > most_open_files else ""


def _count_open_files() -> int:
    """Sockets and pipes too. Not devices, such as /dev/urandom."""
    count = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own.
            count += not stat.S_ISCHR(os.fstat(int(name)).st_mode)
    return count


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
