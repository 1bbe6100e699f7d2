"""Waits on the sockets of all a pass's workers at once, and on a bell that any thread may ring."""

import contextlib
import selectors
import socket
import weakref
from collections.abc import Iterator

from prefetch._processes.worker_set import WorkerProcess
from prefetch._runtime.wakeup import Awaited, Waiting


class Switchboard:
    """Any thread may ring. The rest is for the one that has opened it."""

    def __init__(self) -> None:
        self._needs_bell = False
        self._alarm: socket.socket | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with selectors.DefaultSelector() as self._selector:
            self._bell, alarm = socket.socketpair()
            weakref.finalize(self, alarm.close)  # Not before: another thread may be sending.
            with self._bell:
                alarm.setblocking(False)
                self._alarm = alarm
                self._selector.register(self._bell, selectors.EVENT_READ)
                yield

    def ask_for_bell(self) -> None:
        """Comes before a look for work, so that any which is too late for that look rings."""
        self._needs_bell = True

    def ring_if_asked(self) -> None:
        if self._needs_bell:
            self.ring()

    def ring(self) -> None:
        self._needs_bell = False
        if self._alarm is not None:
            with contextlib.suppress(OSError):
                self._alarm.send(b"!")

    def connect(self, member: WorkerProcess) -> None:
        self._selector.register(member.process.connection.socket, selectors.EVENT_READ, member)

    def disconnect(self, member: WorkerProcess) -> None:
        self._selector.unregister(member.process.connection.socket)

    def flush(self, member: WorkerProcess) -> None:
        """Sends what it can. If some is left, room in the socket will be news."""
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
        """Those that have news."""
        # While a worker is busy, this thread stands for it in the report of a timeout.
        with contextlib.nullcontext() if is_any_busy else Waiting(Awaited.WORK):
            events = self._selector.select(seconds)
        self._needs_bell = False
        members = [key.data for key, _ in events if key.fileobj is not self._bell]
        if len(members) < len(events):
            self._bell.recv(4096)
        return members
