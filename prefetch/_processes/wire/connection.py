"""Messages, with their arrays and file descriptors, over a Unix socket."""

import array
import collections
import contextlib
import errno
import pickle
import socket
import struct
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

# The length of the pickle, and how many arrays follow it.
_HEADER = struct.Struct("QQ")
_MOST_DESCRIPTORS = 3
_MOST_BYTES = 2**30  # In one call: macOS refuses 2 GiB.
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
        # Each chunk of bytes, with the descriptors that travel with its first byte.
        self._unsent: collections.deque[tuple[memoryview, Sequence[int]]] = collections.deque()
        self._reading: Generator[None, None, Received] | None = None

    def post(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Queues a message. Until `flush` sends it, keep its arrays and descriptors as they are."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, 5, buffer_callback=buffers.append)
        chunks = [buffer.raw() for buffer in buffers]
        sizes = array.array("Q", map(len, chunks)).tobytes()
        head = memoryview(_HEADER.pack(len(pickled), len(chunks)) + sizes + pickled)
        self._unsent.extend([(head, descriptors), *((chunk, ()) for chunk in chunks if chunk)])

    def flush(self) -> bool:
        """Sends what it can. True if nothing is left."""
        while self._unsent:
            chunk, descriptors = self._unsent[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self.socket, [chunk[:_MOST_BYTES]], descriptors)
                else:
                    sent = self.socket.send(chunk[:_MOST_BYTES])
            except OSError as error:
                # EMSGSIZE is how macOS says that a descriptor has found no room.
                if error.errno == errno.EAGAIN or (error.errno == errno.EMSGSIZE and descriptors):
                    return False
                raise
            if sent < len(chunk):
                self._unsent[0] = chunk[sent:], ()
            else:
                self._unsent.popleft()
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
        self._unsent.clear()


def _read_message(end: socket.socket) -> Generator[None, None, Received]:
    """Yields whenever the socket has no more for now."""
    while True:
        try:
            start, descriptors, _, _ = socket.recv_fds(end, _HEADER.size, _MOST_DESCRIPTORS)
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
            count = end.recv_into(space[:_MOST_BYTES])
        except BlockingIOError:
            yield
            continue
        if not count:
            raise EOFError
        space = space[count:]
