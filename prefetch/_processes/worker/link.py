"""A worker process's ties to its parent: the socket, the status page and the lifeline."""

import faulthandler
import os
import signal
import socket
import threading
from collections.abc import Sequence

from prefetch._memory.shared_files import Status
from prefetch._processes.wire import lifeline
from prefetch._processes.wire.connection import Connection, close_all


class Link:
    """A fork has none, until it attaches its own."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._files: Sequence[int] = ()
        self.attach(descriptors)
        os.register_at_fork(after_in_child=self._detach)

    def attach(self, descriptors: Sequence[int]) -> None:
        end, status, pipe = descriptors
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        lifeline.hold(pipe)
        faulthandler.enable(status, all_threads=False)
        faulthandler.register(signal.SIGUSR1, status, all_threads=False)
        lifeline.outlast_signals()
        close_all(self._files)
        self._files = (status, pipe)
        self.status = Status(status).numbers
        self.connection = Connection(socket.socket(fileno=end))
        self.connection.socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        self._lock = threading.RLock()
        self._is_sending = False

    def send(self, message: object) -> None:
        """Any thread may log, and so may a finalizer in the middle of this."""
        with self._lock:
            self.connection.post(message)
            if not self._is_sending:
                self._is_sending = True
                try:
                    self.connection.flush()
                finally:
                    self._is_sending = False

    def _detach(self) -> None:
        # The parent learns of a process's end from its socket's, so no child may hold that open.
        self.connection.close()
        self._lock = threading.RLock()
        self._is_sending = False
        lifeline.obey_signals()
