"""Ends a worker, and whatever it has started, when its parent dies in any way."""

import fcntl
import os
import signal
import threading


def hold(descriptor: int) -> None:
    """`descriptor` reads a pipe to which only the parent could write, and never does."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel does the killing, so a worker that is stuck with the GIL held ends too.
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_watch, args=[descriptor], name="lifeline", daemon=True).start()


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.killpg(os.getpgrp(), signal.SIGKILL)
