"""A signal that does not itself wake the main thread is still handled while that thread waits."""

import contextlib
import signal
import threading

import pytest

from prefetch import DataLoader, Pipeline, py_prefetch
from prefetch._runtime.threads import awaited_by
from tests import support


@contextlib.contextmanager
def read_elsewhere(stream, gate):
    reader = threading.Thread(target=next, args=(stream,))
    reader.start()
    gate.wait_until_reached()
    try:
        yield
    finally:
        gate.open()
        reader.join()


@contextlib.contextmanager
def behind_another_reader(gate):
    stream = iter(Pipeline([1, 2]).map(gate.block))
    with read_elsewhere(stream, gate):
        yield stream


@contextlib.contextmanager
def behind_another_stream(gate):
    shared = map(gate.block, [1, 2])
    with read_elsewhere(iter(Pipeline(shared)), gate):
        yield iter(Pipeline(shared))


def one_input(gate):
    return Pipeline([1]).interleave(lambda _: map(gate.block, [1]), workers=1)


WAITS = {
    "buffer": lambda gate: py_prefetch(lambda: [gate.block(1)]),
    "buffer with a timeout": lambda gate: iter(Pipeline([1]).map(gate.block).prefetch(timeout=999)),
    "workers": lambda gate: iter(Pipeline([1]).map(gate.block, workers=2)),
    "loader": lambda gate: iter(
        DataLoader([1], num_workers=1, processes=False, collate_fn=gate.block)
    ),
    "interleave": lambda gate: iter(one_input(gate)),
    "another reader": behind_another_reader,
    "another stream": behind_another_stream,
}


@pytest.mark.parametrize("read", [next, lambda stream: stream.peek()], ids=["next", "peek"])
@pytest.mark.parametrize("stuck", WAITS.values(), ids=WAITS)
def test_ctrl_c_that_lands_on_another_thread_ends_the_wait(stuck, read, gate):
    main = threading.current_thread()
    interrupted = threading.Event()
    noticed = []

    def press():
        gate.wait_until_reached()
        support.wait_until(lambda: awaited_by(main) is not None)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        noticed.append(interrupted.wait(support.LIMIT / 4))
        gate.open()

    presser = threading.Thread(target=press)
    with stuck(gate) as stream:
        presser.start()
        with pytest.raises(KeyboardInterrupt):
            read(stream)
        interrupted.set()
        presser.join()
    assert noticed == [True]


@pytest.mark.subprocess
def test_a_thread_that_forks_wakes_by_itself_in_the_child_where_it_is_the_main_one():
    result = support.script("""
        import os, signal, threading
        from prefetch._runtime.threads import Awaited, Wakeup

        def fork():
            if os.fork() == 0:
                signal.alarm(30)
                Wakeup("item").wait()
                os._exit(0)
            print(os.wait()[1])

        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
    """)
    assert result.stdout == "0\n"
