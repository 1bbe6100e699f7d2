import errno
import os
import socket

import numpy as np
import pytest

from prefetch._memory import shared_files
from prefetch._processes.wire import connection
from prefetch._processes.wire.connection import Connection


def test_messages_larger_than_the_socket_arrive_in_order_with_their_descriptors():
    ends = socket.socketpair()
    sender, receiver = map(Connection, ends)
    for end in ends:
        end.setblocking(False)
    sent = [np.full(size, 7, np.uint8) for size in (0, 10**7, 3, 10**6)]
    files = [shared_files.new_file(len(array)) for array in sent]
    for array, file in zip(sent, files):
        sender.post({"array": array}, [file])
    for array, file in zip(sent, files):
        while (received := receiver.receive()) is None:
            sender.flush()
        (descriptor,) = received.descriptors
        assert np.array_equal(received.message["array"], array)
        assert os.fstat(descriptor).st_size == len(array)
        os.close(descriptor)
        os.close(file)
    sender.close()
    with pytest.raises(EOFError):
        receiver.receive()
    receiver.close()


def test_a_descriptor_that_finds_no_room_is_sent_again_and_each_send_is_bounded(monkeypatch):
    def refuse_once(end, chunks, descriptors):
        monkeypatch.setattr(socket, "send_fds", send)
        assert sum(map(len, chunks)) == 100
        raise OSError(errno.EMSGSIZE, "Message too long")

    send = socket.send_fds
    monkeypatch.setattr(socket, "send_fds", refuse_once)
    monkeypatch.setattr(connection, "_MOST_BYTES", 100)
    sender, receiver = map(Connection, socket.socketpair())
    sender.post(np.arange(1000), [sender.socket.fileno()])
    assert not sender.flush() and sender.flush()
    message, (descriptor,) = receiver.receive()
    assert message.tolist() == [*range(1000)]
    os.close(descriptor)
    sender.close()
    receiver.close()
