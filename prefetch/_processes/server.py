"""A worker process's main loop."""

import contextlib
import faulthandler
import gc
import mmap
import os
import signal
import socket
import sys
import time
from typing import Any

from prefetch._memory.buffers import Buffer, offer_rows
from prefetch._memory.shared_files import IDLE, JOINING, Status
from prefetch._processes import blame, lifeline, pickling, protocol, shipping, torch_worker
from prefetch._processes.connection import Connection
from prefetch._processes.leftovers import Leftovers
from prefetch._processes.pickling import Bytes, Extent, Packer, Packet
from prefetch._processes.protocol import Reply
from prefetch._processes.result_memory import ResultMemory
from prefetch._processes.seeds import Generators
from prefetch._processes.surroundings import Surroundings
from prefetch._state import draws
from prefetch._workers.tasks import Failure

_LARGE_ARENA = 2**26


class _Cancelled(BaseException):
    pass


def serve(socket_descriptor: int, status_descriptor: int, lifeline_descriptor: int) -> None:
    for descriptor in (socket_descriptor, status_descriptor, lifeline_descriptor):
        os.set_inheritable(descriptor, False)
    lifeline.hold(lifeline_descriptor)
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent says when to stop.
    faulthandler.enable(status_descriptor, all_threads=False)
    faulthandler.register(signal.SIGUSR1, status_descriptor, all_threads=False)
    connection = Connection(socket.socket(fileno=socket_descriptor))
    # The parent learns of this process's end from the socket's, so no child may hold it open.
    os.register_at_fork(after_in_child=connection.close)
    server = _Server(Status(status_descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        while received := connection.receive():
            reply = server.answer(*received)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            if reply is not None:
                connection.post(reply)
                connection.flush()
            del received, reply
    os._exit(0)


class _Server:
    def __init__(self, status: Status) -> None:
        self._status = status.numbers
        self._generators = Generators()
        self._surroundings = Surroundings()
        self._buffers: dict[int, mmap.mmap] = {}
        self._work: Any = None
        self._leftovers = Leftovers()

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
            for descriptor in descriptors:
                os.close(descriptor)
        if isinstance(envelope.request, protocol.End):
            return None
        return reply._replace(seconds=time.perf_counter() - began, cpu=time.process_time() - cpu)

    def _route(self, envelope: protocol.Envelope, descriptors: list[int]) -> Reply:
        for number in envelope.retired:
            self._buffers.pop(number, None)
        buffer = None
        if envelope.buffer is not None:
            if descriptors:
                self._buffers[envelope.buffer] = mmap.mmap(descriptors[0], 0)
            buffer = Buffer(self._buffers[envelope.buffer]).lend()
        match envelope.request:
            case protocol.RunTasks() as request:
                return self._run(request, ResultMemory(buffer))
            case protocol.RunShare() as request:
                return self._run_parts(request, ResultMemory(buffer))
            case protocol.Join() as request:
                return self._join(request, buffer)
            case protocol.Begin() as request:
                self._begin(request, descriptors)
            case protocol.Notify(message):
                self._work.receive(pickling.unpack(message))
            case protocol.End(keeps_copy):
                self._end(keeps_copy)
        return Reply()

    def _begin(self, request: protocol.Begin, descriptors: list[int]) -> None:
        self._surroundings.enter(request.context)
        if request.shipment is not None:
            self._end(keeps_copy=False)
            self._work = self._load(request.shipment, descriptors[0])
            pickling.name_script_classes()
            self._generators.spare_none()
            self._work.use_seeder(self._generators)
        if request.dataset_epoch is not None:
            self._work.catch_up(request.dataset_epoch)
        self._seed_and_identify(request)
        if request.shipment is not None:
            torch_worker.shard_datapipe(self._work.dataset, request.workers, request.worker)
            self._work.start(request.worker)

    def _seed_and_identify(self, request: protocol.Begin) -> None:
        # As in torch, the workers' seeds are consecutive. These also suit `np.random.seed`.
        seed = draws.make_key(request.key) % 2**31 + request.worker
        self._generators(seed << 32 | draws.make_key(request.key, request.worker) % 2**32)
        if self._work.dataset is not None:
            torch_worker.seed_datapipe(self._work.dataset, draws.make_key("datapipe", request.key))
            identity = {"id": request.worker, "num_workers": request.workers, "seed": seed}
            self._surroundings.identify({**identity, "dataset": self._work.dataset})

    def _load(self, shipment: shipping.Shipment, descriptor: int) -> Any:
        arena = shipping.map_privately(descriptor)
        if arena.nbytes > _LARGE_ARENA:  # A class or a function's globals may keep it, too.
            self._leftovers.watch(arena)
        gc.disable()  # It would walk a large dataset many times over, and find nothing.
        try:
            return shipping.unpack_shipment(shipment, arena)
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
        finally:
            gc.enable()

    def _end(self, keeps_copy: bool) -> None:
        if self._work is not None:
            self._work.end()
        if not keeps_copy:
            self._leftovers.watch(self._work)
            self._work = None
            self._surroundings.identify(None)
            self._leftovers.collect()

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
