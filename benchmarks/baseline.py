"""An earlier revision of the package, which takes its turns in a process of its own."""

import contextlib
import gc
import io
import pathlib
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import prefetch
from benchmarks import remote, suites
from benchmarks.harness import Figures, Local, Settings, Workload


@contextlib.contextmanager
def running(revision: str) -> Iterator[remote.Remote]:
    command = ["git", "archive", revision, "prefetch"]
    archive = subprocess.run(command, cwd=remote.ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory, filter="data")
        with remote.process(pathlib.Path(directory)) as process:
            if not process.call(_package_path).is_relative_to(directory):
                raise RuntimeError(f"The subprocess did not import prefetch from {revision}.")
            yield process


class Earlier(NamedTuple):
    """A runner of the workload that `process` was last told to `enter`."""

    process: remote.Remote
    name: str

    def digest(self) -> object:
        return self.process.call(_digest, self.name)

    def measure(self) -> Figures:
        return self.process.call(_measure, self.name)


def enter(process: remote.Remote, suite: str, title: str, settings: Settings) -> None:
    process.call(_enter, suite, title, settings)


# The rest runs in the subprocess. The generator is held, since it may own the workload's files.
_workloads: Iterator[Workload]
_workload: Workload


def _package_path() -> pathlib.Path:
    return pathlib.Path(prefetch.__file__)


def _enter(suite: str, title: str, settings: Settings) -> None:
    global _workloads, _workload
    _workloads = suites.workloads(suite, settings)
    _workload = next(workload for workload in _workloads if workload.title == title)
    gc.collect()
    gc.freeze()


def _digest(name: str) -> object:
    return Local(_workload, _workload.ours[name]).digest()


def _measure(name: str) -> Figures:
    return Local(_workload, _workload.ours[name]).measure()
