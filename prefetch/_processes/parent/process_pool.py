"""Keeps a stage's worker processes from one pass to the next, and ends them with the stage."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from prefetch._processes.parent.dispatcher import Dispatcher
from prefetch._processes.parent.worker_set import WorkerSet
from prefetch._processes.wire import blame
from prefetch._processes.wire.pickling import Packer, Packet, unpack
from prefetch._workers.options import Pass, Processes, Workers

# How long a pass waits for a cancelled one to give its processes back, before it starts its own.
_HANDOVER_SECONDS = 2.0


class ProcessPool(Processes):
    """Owns the sets of workers of one stage: usually one, and more if passes run at the same time.

    By default, each pass gets a new copy of the work, even in persistent processes.
    """

    def __init__(self, persistent: bool = False, is_default: bool = False) -> None:
        self.persistent = persistent
        self.is_default = is_default
        self.messages: list[Packet] = []
        self._sending = threading.RLock()
        self._worker_sets: dict[int, list[WorkerSet]] = {}  # By process, since a fork copies this.
        weakref.finalize(self, _close_all, self._worker_sets)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a pipeline has processes of its own."""
        return ProcessPool, (self.persistent, self.is_default), {"messages": list(self.messages)}

    def send(self, message: object) -> bool:
        with self._sending:
            if self.is_abandoned:
                return False
            packer = Packer(sys.maxsize, set(self.tokens))
            self.messages.append(blame.pack(packer, message, "data"))
            return True

    def abandon(self, receive: Callable[[Any], object]) -> None:
        with self._sending:
            self.is_abandoned = True
            for worker_set in self._worker_sets.get(os.getpid(), []):
                if worker_set.user_is_leaving():  # Another pass may be using the rest.
                    worker_set.close()
            while self.messages:
                receive(unpack(self.messages.pop(0)))

    def for_pass(self, this_pass: Pass) -> Workers:
        return Dispatcher(this_pass, self, self.lease)

    @contextlib.contextmanager
    def lease(self, is_leaving: Callable[[], bool]) -> Iterator[WorkerSet]:
        """A set for one pass. `is_leaving` says whether the pass is about to give it back."""
        worker_sets = self._worker_sets.setdefault(os.getpid(), [])
        for worker_set in worker_sets[:]:
            wait = _HANDOVER_SECONDS if worker_set.user_is_leaving() else 0
            if worker_set.in_use.acquire(timeout=wait):
                break
        else:
            worker_set = WorkerSet()
            worker_set.in_use.acquire()
            worker_sets.append(worker_set)
        worker_set.user_is_leaving = is_leaving
        try:
            yield worker_set
        finally:
            worker_set.user_is_leaving = lambda: True  # The user's own would keep its pass alive.
            worker_set.in_use.release()


def _close_all(worker_sets: dict[int, list[WorkerSet]]) -> None:
    for worker_set in worker_sets.pop(os.getpid(), []):
        worker_set.close()
