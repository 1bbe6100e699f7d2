"""Puts a worker's results into the shared buffer that came with the request."""

import math
from typing import Any

import numpy as np

from prefetch._memory.memory import Memory
from prefetch._memory.shared_files import aligned
from prefetch._processes.pickling import Bytes, Extent, Packer, Packet
from prefetch._processes.protocol import LEAST_ROW, LEAST_SHARED, RowLayout


class ResultMemory(Memory):
    """Hands out the buffer from front to back. What does not fit goes through the socket.

    Attributes:
        needed: How far it has got, or would have in a buffer that was large enough.
    """

    feeds_device = True

    def __init__(self, buffer: Bytes | None, start: int = 0) -> None:
        self._buffer = np.empty(0, np.uint8) if buffer is None else buffer
        self._address = self._buffer.ctypes.data
        self.needed = start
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

    def pack_row(self, example: object, rows: RowLayout, row: int) -> Packet:
        """Collating arrays that lie in consecutive rows takes no copy."""
        packet = Packer(LEAST_ROW).pack(example)
        fits = rows.end() <= len(self._buffer)
        blobs: list[Bytes | Extent] = []
        start = 0
        for i, blob in enumerate(packet.blobs):
            assert not isinstance(blob, Extent)
            size = rows.sizes[i] if i < len(rows.sizes) else 0
            if fits and len(blob) == size:
                blobs.append(self._write(blob, Extent(start + row * size, size)))
            else:
                blobs.append(blob.copy())  # The next record may refill the same array.
            start = aligned(start + rows.length * size)
        return packet._replace(blobs=blobs)

    def _place(self, blob: Any) -> Bytes | Extent:
        address = blob.ctypes.data
        if 0 <= address - self._address < len(self._buffer):
            return Extent(address - self._address, len(blob))
        if address in self._overflow:
            self._overflow.remove(address)
            return blob  # type: ignore[no-any-return]
        if span := self._take(len(blob)):
            return self._write(blob, span)
        return blob.copy()  # type: ignore[no-any-return]

    def _take(self, size: int) -> Extent | None:
        offset = aligned(self.needed)
        self.needed = offset + size
        return Extent(offset, size) if self.needed <= len(self._buffer) else None

    def _write(self, blob: Bytes, span: Extent) -> Extent:
        self._buffer[span.offset : span.offset + span.size] = blob
        return span
