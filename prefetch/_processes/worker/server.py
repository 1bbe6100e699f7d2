"""The main loop of the template, of the fork of it that loads the dataset, and of a worker."""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from typing import Any

from prefetch._memory.buffers import Buffer
from prefetch._memory.shared_files import map_file
from prefetch._processes.wire import internals, lifeline, modules, pickling, protocol, settings
from prefetch._processes.wire.connection import Connection
from prefetch._processes.wire.pickling import Bytes, Packer
from prefetch._processes.wire.protocol import IDLE, Reply, Status
from prefetch._processes.worker import template
from prefetch._processes.worker.seeding import Seeder
from prefetch._processes.worker.work_copy import Cancelled, WorkCopy, run_tasks


def serve(descriptors: Sequence[int]) -> None:
    link = _Link(descriptors)
    server = _Server(link)
    modules.after_import("multiprocessing", internals.default_to_fork)
    with contextlib.suppress(EOFError, ConnectionError):
        while received := link.connection.receive():
            reply = server.answer(*received)
            _flush_output()
            if reply is not None:
                link.send(reply)
            del received, reply
    lifeline.end_group()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class _Link:
    """A worker's socket, status page and lifeline. A fork has none until it attaches its own."""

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
        _close_all(self._files)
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


class _Server:
    def __init__(self, link: _Link) -> None:
        self._link = link
        self._mirror = settings.Mirror(link.send)
        self._copy = WorkCopy(self._mirror, Seeder())
        self._buffers: dict[int, Any] = {}
        self._is_forked = False

    def answer(self, envelope: protocol.Envelope, descriptors: list[int]) -> Reply | None:
        self._link.status[Status.REQUEST] = envelope.number
        try:
            reply = self._route(envelope, descriptors)
        except Cancelled:
            reply = Reply(None)
        except BaseException as error:
            reply = Reply(None, Packer(sys.maxsize).pack(error))
        finally:
            self._link.status[Status.PART] = IDLE
            _close_all(descriptors)
        if isinstance(envelope.request, protocol.Unanswered):
            return None
        if reply and self._is_forked and (imported := self._template.new_modules.take()):
            return reply._replace(imported=imported)
        return reply

    def _route(self, envelope: protocol.Envelope, descriptors: list[int]) -> Reply | None:
        buffer = self._buffer_for(envelope, descriptors)
        match envelope.request:
            case protocol.RunTasks(tasks):
                return run_tasks(self._copy.work, tasks, buffer, self._link.status)
            case protocol.Import(parents, module):
                self._template.import_all(parents, [module])
            case protocol.Prepare() as request:
                return Reply(answer=self._template.prepare(request))
            case protocol.Load(shipment):
                return Reply(answer=self._template.load(self._copy, shipment, descriptors[0]))
            case protocol.Fork():
                return self._fork(descriptors)
            case protocol.AwaitExit(pid):
                return Reply(answer=self._template.reaper.exit_code(pid))
            case protocol.Begin() as request:
                self._copy.begin(request, descriptors)
            case protocol.Notify(message):
                self._copy.work.receive(pickling.unpack(message))
            case protocol.End(keeps_copy):
                self._end(keeps_copy)
        return Reply()

    def _buffer_for(self, envelope: protocol.Envelope, descriptors: list[int]) -> Bytes | None:
        for number in envelope.retired:
            self._buffers.pop(number, None)
        if envelope.buffer is None:
            return None
        if descriptors:
            self._buffers[envelope.buffer] = map_file(descriptors[0])
        return Buffer(self._buffers[envelope.buffer], is_shared=False).lend()

    @functools.cached_property
    def _template(self) -> template.Template:
        return template.Template(self._mirror)

    def _fork(self, descriptors: list[int]) -> Reply | None:
        """None in the new process."""
        with lifeline.signals_held_back():
            if pid := template.fork():
                return Reply(answer=pid)
            self._link.attach(descriptors)
        descriptors.clear()
        self._is_forked = True
        self._template.reaper.stop()
        return None

    def _end(self, keeps_copy: bool) -> None:
        try:
            self._copy.end(keeps_copy)
        finally:
            if self._is_forked and not keeps_copy:
                internals.remove_semaphores()
                _flush_output()
                self._link.connection.close()  # Now, so that nobody waits for its memory to go.
                lifeline.end_group()
