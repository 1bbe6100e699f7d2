"""Runs tasks in a worker process, and writes their results to shared memory."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from prefetch._memory.memory import Memory
from prefetch._memory.shared_files import aligned
from prefetch._processes.wire import blame, pickling
from prefetch._processes.wire.pickling import Bytes, Extent, Packer, Packet
from prefetch._processes.wire.protocol import COLLATING, LEAST_SHARED, Reply, Status
from prefetch._workers.tasks import Failure, Work


class Cancelled(BaseException):
    """The parent wants no more of this pass."""


def run_tasks(
    work: Work, tasks: Sequence[Packet], buffer: Bytes | None, status: memoryview
) -> Reply:
    """Keeps `status` up to date, so that the parent can tell which record a crash was on."""
    began, cpu = time.perf_counter(), time.process_time()
    memory = ResultMemory(buffer)
    packets = []
    for position, packet in enumerate(tasks):
        if status[Status.CANCELLED]:
            raise Cancelled
        status[Status.TASK] = position
        result = _run(work, packet, memory, status)
        status[Status.PART] = COLLATING
        try:
            packets.append(memory.pack(result))
        except Exception as error:
            problem, _ = blame.unsendable(result, "result", error).args
            advice = "Return arrays and plain values, or pass processes=False."
            packets.append(memory.pack(Failure(TypeError(f"{problem} {advice}"))))
    return Reply(
        packets, None, time.perf_counter() - began, time.process_time() - cpu, memory.needed
    )


def _run(work: Work, packet: Packet, memory: Memory, status: memoryview) -> object:
    status[Status.PART] = COLLATING
    try:
        task = pickling.unpack(packet)
    except Exception as error:
        error.add_note("Raised in unpickling an item in a worker process.")
        return Failure(error)
    status[Status.PART] = 0
    try:
        return work.run(task, memory, partial(_progress, status))
    except Cancelled:
        raise
    except BaseException as error:
        return Failure(error)


def _progress(status: memoryview, count: int) -> Iterator[int]:
    for part in range(count):
        if status[Status.CANCELLED]:
            raise Cancelled
        status[Status.PART] = part
        yield part
    status[Status.PART] = COLLATING


class ResultMemory(Memory):
    """Hands out the shared buffer of a request. What does not fit goes through the socket.

    Attributes:
        needed: How far it has got, or would have in a buffer that was large enough.
    """

    feeds_device = True

    def __init__(self, buffer: Bytes | None) -> None:
        self._buffer = np.empty(0, np.uint8) if buffer is None else buffer
        self._address = self._buffer.ctypes.data
        self.needed = 0
        self._overflow: set[int] = set()  # The addresses of arrays that are counted in `needed`.

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < LEAST_SHARED or dtype.hasobject:
            return np.empty(shape, dtype)
        if span := self._take(size):
            return np.ndarray(shape, dtype, self._buffer, span.offset)
        array = np.empty(shape, dtype)
        self._overflow.add(array.ctypes.data)
        return array

    def pack(self, value: object) -> Packet:
        packet = Packer(LEAST_SHARED).pack(value)
        return packet._replace(blobs=[self._place(blob) for blob in packet.blobs])

    def _place(self, blob: Any) -> Bytes | Extent:
        address = blob.ctypes.data
        if 0 <= address - self._address < len(self._buffer):
            return Extent(address - self._address, len(blob))
        if address in self._overflow:
            self._overflow.remove(address)
            return blob  # type: ignore[no-any-return]
        if span := self._take(len(blob)):
            self._buffer[span.offset : span.offset + span.size] = blob
            return span
        return blob.copy()  # type: ignore[no-any-return]

    def _take(self, size: int) -> Extent | None:
        offset = aligned(self.needed)
        self.needed = offset + size
        return Extent(offset, size) if self.needed <= len(self._buffer) else None
