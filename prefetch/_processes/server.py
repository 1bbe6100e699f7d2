"""A worker process's main loop."""

import contextlib
import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from prefetch._memory.buffers import Buffer, offer_rows
from prefetch._memory.shared_files import IDLE, JOINING, Status, map_file
from prefetch._processes import (
    blame,
    imports,
    lifeline,
    pickling,
    protocol,
    shipping,
    template,
    torch_worker,
)
from prefetch._processes.connection import Connection, close_all
from prefetch._processes.pickling import Bytes, Extent, Packer, Packet
from prefetch._processes.protocol import Reply
from prefetch._processes.result_memory import ResultMemory
from prefetch._processes.seeds import Generators, OwnGenerators
from prefetch._processes.surroundings import Surroundings
from prefetch._state import draws
from prefetch._workers.tasks import Failure


class _Cancelled(BaseException):
    pass


def serve(*descriptors: int) -> None:
    link = _Link()
    link.attach(descriptors)
    server = _Server(link)
    with contextlib.suppress(EOFError, ConnectionError):
        while received := link.connection.receive():
            reply = server.answer(*received)
            _flush_output()
            if reply is not None:
                link.send(reply)
            del received, reply
    lifeline.end_group()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """It would walk a large dataset many times over, and find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _flush_files() -> None:
    """Those that this worker has opened. A collection may close one with its buffer unwritten."""
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with contextlib.suppress(Exception):
                each.flush()


class _Link:
    """This process's ties to the parent. A fork has none, until it attaches its own."""

    def __init__(self) -> None:
        self._files: Sequence[int] = ()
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
    """Serves as the template, as the fork of it that loads the dataset, or as a worker."""

    def __init__(self, link: _Link) -> None:
        self._link = link
        self._status = link.status
        self._generators = Generators()
        self._surroundings = Surroundings(link.send)
        self._new_modules = imports.NewModules()
        self._buffers: dict[int, Any] = {}
        self._reaper: template.Reaper | None = None
        self._open_files = 0
        self._is_forked = False
        self._work: Any = None
        self._has_started = False
        self._its_generators: list[Any] = []
        self._watch = OwnGenerators([])
        self._never_freed: list[object] = []

    def answer(self, envelope: protocol.Envelope, descriptors: list[int]) -> Reply | None:
        began = time.perf_counter()
        cpu = time.process_time()
        self._status[Status.REQUEST] = envelope.number
        try:
            reply = self._route(envelope, descriptors)
        except _Cancelled:
            reply = Reply(None)
        except BaseException as error:
            reply = Reply(None, Packer(sys.maxsize).pack(error))
        finally:
            self._status[Status.PART] = IDLE
            close_all(descriptors)
        if isinstance(envelope.request, protocol.End):
            if self._is_forked and not envelope.request.keeps_copy:
                self._exit()
            return None
        return reply and reply._replace(
            seconds=time.perf_counter() - began,
            cpu=time.process_time() - cpu,
            imported=self._new_modules.take(),
            draws=self._watch.take_seen(),
        )

    def _route(self, envelope: protocol.Envelope, descriptors: list[int]) -> Reply | None:
        for number in envelope.retired:
            self._buffers.pop(number, None)
        buffer = None
        if envelope.buffer is not None:
            if descriptors:
                self._buffers[envelope.buffer] = map_file(descriptors[0])
            buffer = Buffer(self._buffers[envelope.buffer], is_shared=False).lend()
        match envelope.request:
            case protocol.RunTasks() as request:
                return self._run(request, ResultMemory(buffer))
            case protocol.RunShare() as request:
                return self._run_parts(request, ResultMemory(buffer))
            case protocol.Join() as request:
                return self._join(request, buffer)
            case protocol.Prepare() as request:
                return Reply(answer=self._prepare(request))
            case protocol.Load(shipment):
                return Reply(answer=self._load_for_forks(shipment, descriptors[0]))
            case protocol.Fork():
                return self._fork(descriptors)
            case protocol.AwaitExit(pid):
                return Reply(answer=self._reaper and self._reaper.exit_code(pid))
            case protocol.Begin() as request:
                return Reply(answer=self._begin(request, descriptors))
            case protocol.Notify(message):
                self._work.receive(pickling.unpack(message))
            case protocol.End(keeps_copy):
                self._end(keeps_copy)
        return Reply()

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
        with _no_collection():
            self._load(shipment, descriptor)
            # A worker that freed a long container would copy all its pages, only to exit.
            generators, self._never_freed = template.survey_new_objects()
            gc.freeze()
        has_made_generators = set(map(id, generators)) - set(map(id, self._its_generators))
        return template.can_fork(open_files) and not has_made_generators

    def _fork(self, descriptors: list[int]) -> Reply | None:
        """None in the new process."""
        with lifeline.signals_held_back():
            if pid := template.fork():
                return Reply(answer=pid)
            self._link.attach(descriptors)
        descriptors.clear()
        self._status = self._link.status
        self._is_forked = True
        if self._reaper is not None:
            self._reaper.stop()
            self._reaper = None
        return None

    def _exit(self) -> None:
        _flush_output()
        self._link.connection.close()  # Now, so that nobody waits for its memory to be freed.
        lifeline.end_group()

    def _begin(self, request: protocol.Begin, descriptors: list[int]) -> list[str]:
        """Names the global generators that `worker_init_fn` has seeded in vain."""
        self._surroundings.enter(request.context)
        if request.shipment is not None:
            self._end(keeps_copy=False)
            imports.import_all(request.shipment.modules)
            with _no_collection():
                self._load(request.shipment, descriptors[0])
        if request.dataset_epoch is not None:
            self._work.catch_up(request.dataset_epoch)
        self._seed_and_identify(request)
        if self._has_started:
            return []
        self._has_started = True
        torch_worker.shard_datapipe(self._work.dataset, request.workers, request.worker)
        seeded = self._generators.seeded_by(partial(self._work.start, request.worker))
        self._watch = OwnGenerators(self._its_generators)
        return seeded

    def _seed_and_identify(self, request: protocol.Begin) -> None:
        # As in torch, the workers' seeds are consecutive. These also suit `np.random.seed`.
        seed = draws.make_key(request.key) % 2**31 + request.worker
        self._generators(seed << 32 | draws.make_key(request.key, request.worker) % 2**32)
        if self._work.dataset is not None:
            torch_worker.seed_datapipe(self._work.dataset, draws.make_key("datapipe", request.key))
            identity = {"id": request.worker, "num_workers": request.workers, "seed": seed}
            self._surroundings.identify({**identity, "dataset": self._work.dataset})

    def _load(self, shipment: shipping.Shipment, descriptor: int) -> None:
        arena = shipping.map_privately(descriptor)
        try:
            self._work, self._its_generators = shipping.unpack_shipment(shipment, arena)
        except ImportError as error:
            error.add_note(
                "A worker process imports your modules by name. Put this one on sys.path, or "
                "pass it to cloudpickle.register_pickle_by_value."
            )
            raise
        except getattr(sys.modules.get("multiprocessing"), "AuthenticationError", ()) as error:
            error.add_note(
                "The proxy of a Manager that has an authkey of its own cannot be sent to a worker "
                "process. Connect to the Manager in the worker, on first use or in worker_init_fn."
            )
            raise
        self._surroundings.apply()
        pickling.name_script_classes()
        self._generators.spare_none()
        self._work.use_seeder(self._generators)
        self._has_started = False

    def _end(self, keeps_copy: bool) -> None:
        if self._work is None:
            return
        self._work.end()
        if not keeps_copy:
            _flush_files()
            self._work = None
            self._surroundings.identify(None)
            gc.collect()  # A cycle would keep its caches, and its files open.

    def _run(self, request: protocol.RunTasks, output: ResultMemory) -> Reply:
        packets = []
        for position, task in enumerate(request.tasks):
            self._status[Status.TASK] = position
            self._status[Status.PART] = JOINING
            try:
                data = pickling.unpack(task.data)
            except Exception as error:
                error.add_note("Raised in unpickling an item in a worker process.")
                packets.append(output.pack(Failure(error)))
                continue
            results = [
                Failure(task.crashes[part]) if part in task.crashes else self._run_part(data, part)
                for part in range(task.parts)
            ]
            packets.append(self._finish(data, results, output))
        return Reply(packets, needed=output.needed)

    def _run_parts(self, request: protocol.RunShare, output: ResultMemory) -> Reply:
        self._status[Status.TASK] = 0
        data = pickling.unpack(request.data)
        packets = [
            output.pack_row(self._run_part(data, part), request.rows, part)
            for part in request.parts
        ]
        sizes = tuple(b.size if isinstance(b, Extent) else len(b) for b in packets[0].blobs)
        return Reply(packets, sizes=sizes)

    def _join(self, request: protocol.Join, buffer: Bytes | None) -> Reply:
        self._status[Status.TASK] = 0
        self._status[Status.PART] = JOINING
        data = pickling.unpack(request.data)
        start = 0 if buffer is None else request.rows.end()
        if buffer is not None:
            offer_rows(buffer)
        output = ResultMemory(buffer, start)
        results = [pickling.unpack(packet, buffer) for packet in request.results]
        return Reply([self._finish(data, results, output)], needed=output.needed)

    def _run_part(self, data: Any, part: int) -> object:
        if self._status[Status.CANCELLED]:
            raise _Cancelled
        self._status[Status.PART] = part
        try:
            return self._work.run(data, part)
        except BaseException as error:
            return Failure(error)
        finally:
            if self._watch.parts_left:
                self._watch.look(self._work.describe(data, part))

    def _finish(self, data: Any, results: list[object], output: ResultMemory) -> Packet:
        self._status[Status.PART] = JOINING
        try:
            outcome = self._work.join(data, results, output)
        except BaseException as error:
            outcome = Failure(error)
        try:
            return output.pack(outcome)
        except Exception as error:
            problem = blame.explain(outcome, "result", error)
            advice = "Return arrays and plain values, or use threads."
            return output.pack(Failure(TypeError(f"{problem} {advice}")))
