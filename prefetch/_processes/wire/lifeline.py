"""A worker ends with its parent, however that dies, and not before."""

import contextlib
import fcntl
import os
import select
import signal
import threading
from collections.abc import Iterator

# A terminal or a scheduler sends these to every process of a job. If the parent handles one, it
# still needs its workers. If not, they end with it.
_FOR_THE_PARENT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
_ALL = (*_FOR_THE_PARENT, signal.SIGUSR1)  # That one has a worker write its stack.


def hold(descriptor: int) -> None:
    """`descriptor` reads a pipe to which only the parent could write, and never does."""
    if not hasattr(fcntl, "F_SETSIG"):
        threading.Thread(target=_watch, args=[descriptor], name="lifeline", daemon=True).start()
        return
    # The kernel does the killing, so a worker that is stuck with the GIL held ends too.
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    if has_hung_up(descriptor):
        end_group()


def end_group() -> None:
    """Ends this process, and whatever it has started."""
    os.killpg(os.getpgrp(), signal.SIGKILL)


def has_hung_up(descriptor: int, seconds: float = 0) -> bool:
    """Whether the other end of a pipe or a socket is closed, or closes within that time."""
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    return bool(poll.poll(1000 * seconds))


@contextlib.contextmanager
def signals_held_back() -> Iterator[None]:
    """A process that is started within this gets none until it calls `outlast_signals`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def outlast_signals() -> None:
    for number in _FOR_THE_PARENT:
        signal.signal(number, _do_nothing)  # Not SIG_IGN, which other programs would inherit.
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ALL)


def obey_signals() -> None:
    """For a worker's own child, which it may want to terminate."""
    for number in _FOR_THE_PARENT:
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)


def _do_nothing(*_: object) -> None:
    pass


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    end_group()
