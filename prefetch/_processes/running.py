"""Runs tasks in a worker process, and keeps its status page up with where it is."""

from typing import Any

from prefetch._memory.buffers import offer_rows
from prefetch._memory.shared_files import JOINING, Status
from prefetch._processes import blame, pickling, protocol
from prefetch._processes.pickling import Bytes, Extent, Packet
from prefetch._processes.protocol import Reply
from prefetch._processes.result_memory import ResultMemory
from prefetch._processes.work_copy import WorkCopy
from prefetch._workers.tasks import Failure


class Cancelled(BaseException):
    """The parent wants no more of this pass."""


class Runner:
    def __init__(self, copy: WorkCopy, status: "memoryview[int]") -> None:
        self._copy = copy
        self._status = status

    def run_tasks(self, request: protocol.RunTasks, output: ResultMemory) -> Reply:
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

    def run_share(self, request: protocol.RunShare, output: ResultMemory) -> Reply:
        self._status[Status.TASK] = 0
        data = pickling.unpack(request.data)
        packets = [
            output.pack_row(self._run_part(data, part), request.rows, part)
            for part in request.parts
        ]
        sizes = tuple(b.size if isinstance(b, Extent) else len(b) for b in packets[0].blobs)
        return Reply(packets, sizes=sizes)

    def join(self, request: protocol.Join, buffer: Bytes | None) -> Reply:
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
            raise Cancelled
        self._status[Status.PART] = part
        try:
            return self._copy.work.run(data, part)
        except BaseException as error:
            return Failure(error)
        finally:
            if self._copy.watch.parts_left:
                self._copy.watch.look(self._copy.work.describe(data, part))

    def _finish(self, data: Any, results: list[object], output: ResultMemory) -> Packet:
        self._status[Status.PART] = JOINING
        try:
            outcome = self._copy.work.join(data, results, output)
        except BaseException as error:
            outcome = Failure(error)
        try:
            return output.pack(outcome)
        except Exception as error:
            problem = blame.explain(outcome, "result", error)
            advice = "Return arrays and plain values, or use threads."
            return output.pack(Failure(TypeError(f"{problem} {advice}")))
