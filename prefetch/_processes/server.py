"""The main loop of the template, of the fork of it that loads the dataset, and of a worker."""

import contextlib
import gc
import sys
import time
from typing import Any

from prefetch._memory.buffers import Buffer
from prefetch._memory.shared_files import IDLE, Status, map_file
from prefetch._processes import imports, lifeline, pickling, protocol, shipping, template
from prefetch._processes.connection import close_all
from prefetch._processes.link import Link
from prefetch._processes.pickling import Bytes, Packer
from prefetch._processes.protocol import Reply
from prefetch._processes.result_memory import ResultMemory
from prefetch._processes.running import Cancelled, Runner
from prefetch._processes.surroundings import Surroundings
from prefetch._processes.work_copy import WorkCopy, no_collection


def serve(*descriptors: int) -> None:
    link = Link(descriptors)
    server = _Server(link)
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


class _Server:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._surroundings = Surroundings(link.send)
        self._copy = WorkCopy(self._surroundings)
        self._new_modules = imports.NewModules()
        self._buffers: dict[int, Any] = {}
        self._reaper: template.Reaper | None = None
        self._open_files = 0
        self._is_forked = False
        self._never_freed: list[object] = []

    def answer(self, envelope: protocol.Envelope, descriptors: list[int]) -> Reply | None:
        began = time.perf_counter()
        cpu = time.process_time()
        self._link.status[Status.REQUEST] = envelope.number
        try:
            reply = self._route(envelope, descriptors)
        except Cancelled:
            reply = Reply(None)
        except BaseException as error:
            reply = Reply(None, Packer(sys.maxsize).pack(error))
        finally:
            self._link.status[Status.PART] = IDLE
            close_all(descriptors)
        if isinstance(envelope.request, protocol.End):
            if self._is_forked and not envelope.request.keeps_copy:
                self._exit()
            return None
        return reply and reply._replace(
            seconds=time.perf_counter() - began,
            cpu=time.process_time() - cpu,
            imported=self._new_modules.take(),
            draws=self._copy.watch.take_seen(),
        )

    def _route(self, envelope: protocol.Envelope, descriptors: list[int]) -> Reply | None:
        buffer = self._buffer_for(envelope, descriptors)
        runner = Runner(self._copy, self._link.status)
        match envelope.request:
            case protocol.RunTasks() as request:
                return runner.run_tasks(request, ResultMemory(buffer))
            case protocol.RunShare() as request:
                return runner.run_share(request, ResultMemory(buffer))
            case protocol.Join() as request:
                return runner.join(request, buffer)
            case protocol.Prepare() as request:
                return Reply(answer=self._prepare(request))
            case protocol.Load(shipment):
                return Reply(answer=self._load_for_forks(shipment, descriptors[0]))
            case protocol.Fork():
                return self._fork(descriptors)
            case protocol.AwaitExit(pid):
                return Reply(answer=self._reaper and self._reaper.exit_code(pid))
            case protocol.Begin() as request:
                return Reply(answer=self._copy.begin(request, descriptors))
            case protocol.Notify(message):
                self._copy.work.receive(pickling.unpack(message))
            case protocol.End(keeps_copy):
                self._copy.end(keeps_copy)
        return Reply()

    def _buffer_for(self, envelope: protocol.Envelope, descriptors: list[int]) -> Bytes | None:
        for number in envelope.retired:
            self._buffers.pop(number, None)
        if envelope.buffer is None:
            return None
        if descriptors:
            self._buffers[envelope.buffer] = map_file(descriptors[0])
        return Buffer(self._buffers[envelope.buffer], is_shared=False).lend()

    def _prepare(self, request: protocol.Prepare) -> bool:
        """Whether this process can be the template."""
        if self._reaper is None:
            self._reaper = template.Reaper()
            self._open_files = template.count_open_files()
        self._reaper.stop()
        self._surroundings.enter(request.context)
        imports.import_all([*request.shipped, *request.seen_in_workers])
        self._surroundings.apply()
        can_fork = self._reaper.works and template.can_fork(self._open_files)
        if not can_fork or template.have_generators(request.shipped):
            return False
        self._reaper.start()
        return True

    def _load_for_forks(self, shipment: shipping.Shipment, descriptor: int) -> bool:
        """Whether the workers can all start from this one copy."""
        open_files = template.count_open_files() + shipment.files
        with no_collection():
            self._copy.load(shipment, descriptor)
            # A worker that freed a long container would copy all its pages, only to exit.
            generators, self._never_freed = template.survey_new_objects()
            gc.freeze()
        has_made_generators = set(map(id, generators)) - set(map(id, self._copy.generators))
        return template.can_fork(open_files) and not has_made_generators

    def _fork(self, descriptors: list[int]) -> Reply | None:
        """None in the new process."""
        with lifeline.signals_held_back():
            if pid := template.fork():
                return Reply(answer=pid)
            self._link.attach(descriptors)
        descriptors.clear()
        self._is_forked = True
        if self._reaper is not None:
            self._reaper.stop()
            self._reaper = None
        return None

    def _exit(self) -> None:
        _flush_output()
        self._link.connection.close()  # Now, so that nobody waits for its memory to be freed.
        lifeline.end_group()
