"""Messages, with their arrays and file descriptors, over a Unix socket."""

import array
import collections
import contextlib
import errno
import itertools
import os
import pickle
import socket
import struct
import threading
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

# The length of the pickle, and how many arrays follow it.
_HEADER = struct.Struct("QQ")
_MOST_CHUNKS = 256
_MOST_DESCRIPTORS = 3
_MOST_BYTES = 2**30  # In one call: macOS refuses 2 GiB.
_SOCKET_BYTES = 2**22

# Held while descriptors are open but not yet recorded. A child that the program forks closes those
# that are recorded: if it kept a worker's end of a socket, that worker's death would go unseen.
no_fork = threading.RLock()
os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)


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
        self._unsent: collections.deque[tuple[memoryview, list[int]]] = collections.deque()
        self._reading: Generator[None, None, Received] | None = None

    def post(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Queues a message for `flush`. Until then, its arrays must not change."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, 5, buffer_callback=buffers.append)
        chunks = [buffer.raw() for buffer in buffers]
        sizes = array.array("Q", map(len, chunks)).tobytes()
        head = _HEADER.pack(len(pickled), len(chunks)) + sizes + pickled
        rest: Any = [(chunk, []) for chunk in chunks if len(chunk)]
        with no_fork:
            self._unsent.extend([(memoryview(head), _duplicates(descriptors)), *rest])

    def flush(self) -> bool:
        """Sends what it can. True if nothing is left."""
        while self._unsent:
            try:
                sent = self._send_some()
            except BlockingIOError:
                return False
            except OSError as error:
                # This is how macOS says that a descriptor has found no room.
                if error.errno == errno.EMSGSIZE and self._unsent[0][1]:
                    return False
                raise
            while sent:
                chunk, _ = self._unsent.popleft()
                if sent < len(chunk):
                    self._unsent.appendleft((chunk[sent:], []))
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
            _, descriptors = self._unsent.popleft()
            close_all(descriptors)

    def _send_some(self) -> int:
        _, descriptors = self._unsent[0]
        chunks: list[memoryview] = []
        room = _MOST_BYTES
        for chunk, its_descriptors in list(itertools.islice(self._unsent, _MOST_CHUNKS)):
            if not room or (chunks and its_descriptors):
                break
            chunks.append(chunk[:room])
            room -= len(chunks[-1])
        if not descriptors:
            return self.socket.sendmsg(chunks)
        sent = socket.send_fds(self.socket, chunks, descriptors)
        with no_fork:
            close_all(descriptors)
            descriptors.clear()
        return sent


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _duplicates(descriptors: Sequence[int]) -> list[int]:
    copies: list[int] = []
    try:
        copies.extend(map(os.dup, descriptors))
    except OSError:
        close_all(copies)
        raise
    return copies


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
