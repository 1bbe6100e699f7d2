"""Calls functions in a new Python process, which has imported and allocated nothing yet."""

import contextlib
import gc
import multiprocessing
import os
import pathlib
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

ROOT = pathlib.Path(__file__).parent.parent

T = TypeVar("T")


class Remote:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._connection.send((function, arguments))
        value, error = self._connection.recv()
        if error:
            raise RuntimeError(f"In a subprocess:\n{error}")
        return value


@contextlib.contextmanager
def process(package_root: pathlib.Path = ROOT) -> Iterator[Remote]:
    """A process that imports `prefetch` from `package_root`."""
    ours, theirs = multiprocessing.Pipe()
    code = f"from benchmarks import remote; remote.serve({theirs.fileno()})"
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", code],
        env={**os.environ, "PYTHONPATH": f"{package_root}{os.pathsep}{ROOT}"},
        pass_fds=[theirs.fileno()],
    )
    theirs.close()
    with child, ours:
        try:
            yield Remote(ours)
        finally:
            # Closing the pipe would not do: a forked worker of torch's may hold it open.
            with contextlib.suppress(OSError):
                ours.send(None)


def call_once(function: Callable[..., T], *arguments: Any) -> T:
    with process() as remote:
        return remote.call(function, *arguments)


def serve(descriptor: int) -> None:
    with Connection(descriptor) as connection:
        for function, arguments in iter(connection.recv, None):
            try:
                connection.send((function(*arguments), None))
            except Exception:
                connection.send((None, traceback.format_exc()))
    gc.collect()  # grain's iterators complain if they are left for the interpreter's exit.
