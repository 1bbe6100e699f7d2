"""Messages, with their arrays and file descriptors, over a Unix socket."""

import array
import collections
import contextlib
import itertools
import os
import pickle
import socket
import struct
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

# The length of the pickle, and how many arrays follow it.
_HEADER = struct.Struct("QQ")
_MOST_CHUNKS = 256
_SOCKET_BYTES = 2**22


class Received(NamedTuple):
    message: Any
    descriptors: list[int]


class Connection:
    """One end of a socket, which may or may not block.

    The parent's ends do not, so that one thread serves every worker and no worker can hold it up.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        with contextlib.suppress(OSError):  # Only for speed, and some systems refuse this much.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        # Each chunk of bytes, with a descriptor that travels with its first byte.
        self._unsent: collections.deque[tuple[memoryview, int | None]] = collections.deque()
        self._reading: Generator[None, None, Received] | None = None

    def post(self, message: object, descriptor: int | None = None) -> None:
        """Queues a message for `flush`. Until then, its arrays must not change."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, 5, buffer_callback=buffers.append)
        chunks = [buffer.raw() for buffer in buffers]
        sizes = array.array("Q", map(len, chunks)).tobytes()
        head = _HEADER.pack(len(pickled), len(chunks)) + sizes + pickled
        self._unsent.append((memoryview(head), None if descriptor is None else os.dup(descriptor)))
        self._unsent.extend((chunk, None) for chunk in chunks if len(chunk))

    def flush(self) -> bool:
        """Sends what it can. True if nothing is left."""
        while self._unsent:
            try:
                sent = self._send_some()
            except BlockingIOError:
                return False
            while sent:
                chunk, _ = self._unsent.popleft()
                if sent < len(chunk):
                    self._unsent.appendleft((chunk[sent:], None))
                    break
                sent -= len(chunk)
        return True

    def receive(self) -> Received | None:
        """The next message, or None if it has not all come. EOFError if the other end is gone."""
        if self._reading is None:
            self._reading = _read_message(self.socket)
        try:
            next(self._reading)
        except StopIteration as finished:
            self._reading = None
            received: Received = finished.value
            return received
        except ConnectionError:
            raise EOFError from None
        return None

    def close(self) -> None:
        self.socket.close()
        self._reading = None
        while self._unsent:
            _, descriptor = self._unsent.popleft()
            if descriptor is not None:
                os.close(descriptor)

    def _send_some(self) -> int:
        first, descriptor = self._unsent[0]
        chunks = [first]
        for chunk, later_descriptor in itertools.islice(self._unsent, 1, _MOST_CHUNKS):
            if later_descriptor is not None:
                break
            chunks.append(chunk)
        if descriptor is None:
            return self.socket.sendmsg(chunks)
        sent = socket.send_fds(self.socket, chunks, [descriptor])
        os.close(descriptor)
        return sent


def _read_message(end: socket.socket) -> Generator[None, None, Received]:
    """Yields whenever the socket has no more for now."""
    while True:
        try:
            start, descriptors, _, _ = socket.recv_fds(end, _HEADER.size, 1)
            break
        except BlockingIOError:
            yield
    header = bytearray(start.ljust(_HEADER.size))
    yield from _fill(end, memoryview(header)[len(start) :])
    length, count = _HEADER.unpack(header)
    body = memoryview(bytearray(8 * count + length))
    yield from _fill(end, body)
    buffers = [np.empty(size, np.uint8) for size in body[: 8 * count].cast("Q")]
    for buffer in buffers:
        yield from _fill(end, buffer.data)
    return Received(pickle.loads(body[8 * count :], buffers=buffers), descriptors)


def _fill(end: socket.socket, space: memoryview) -> Generator[None, None, None]:
    while len(space):
        try:
            count = end.recv_into(space)
        except BlockingIOError:
            yield
            continue
        if not count:
            raise EOFError
        space = space[count:]
