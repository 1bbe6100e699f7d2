"""Waits on the sockets of all a pass's workers at once, until any thread wakes it."""

import contextlib
import selectors
import socket
import weakref
from collections.abc import Iterator

from prefetch._processes.parent.worker_set import WorkerProcess
from prefetch._runtime.wakeup import Awaited, Waiting


class Poller:
    """Any thread may wake it. The rest is for the thread that has opened it."""

    def __init__(self) -> None:
        self._wants_wakeup = False
        self._write_end: socket.socket | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with selectors.DefaultSelector() as self._selector:
            self._read_end, write_end = socket.socketpair()
            weakref.finalize(self, write_end.close)  # Not before: another thread may be sending.
            with self._read_end:
                write_end.setblocking(False)
                self._write_end = write_end
                self._selector.register(self._read_end, selectors.EVENT_READ)
                yield

    def ask_for_wakeup(self) -> None:
        """Call this before looking for tasks, so that one which comes too late wakes it."""
        self._wants_wakeup = True

    def wake_if_asked(self) -> None:
        if self._wants_wakeup:
            self.wake()

    def wake(self) -> None:
        self._wants_wakeup = False
        if self._write_end is not None:
            with contextlib.suppress(OSError):
                self._write_end.send(b"!")

    def connect(self, member: WorkerProcess) -> None:
        self._selector.register(member.process.connection.socket, selectors.EVENT_READ, member)

    def disconnect(self, member: WorkerProcess) -> None:
        self._selector.unregister(member.process.connection.socket)

    def flush(self, member: WorkerProcess) -> None:
        """Sends what it can. If some is left, `wait` returns once the socket has room."""
        connection = member.process.connection
        try:
            blocked = not connection.flush()
        except ConnectionError:  # Reading will find that it has died.
            blocked = False
        if blocked != member.blocked:
            member.blocked = blocked
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if blocked else 0)
            self._selector.modify(connection.socket, events, member)

    def wait(self, seconds: float | None, is_any_busy: bool) -> list[WorkerProcess]:
        """The workers whose sockets are ready."""
        # While a worker is busy, this thread stands for it in the report of a timeout.
        with contextlib.nullcontext() if is_any_busy else Waiting(Awaited.WORK):
            events = self._selector.select(seconds)
        self._wants_wakeup = False
        members = [key.data for key, _ in events if key.fileobj is not self._read_end]
        if len(members) < len(events):
            self._read_end.recv(4096)
        return members
