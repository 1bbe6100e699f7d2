"""Helpers that several test files share."""

import importlib
import os
import subprocess
import sys
import textwrap
import uuid

import numpy as np
import pytest

from prefetch import DataLoader
from prefetch._memory.shared_files import map_file
from prefetch._processes.wire import shipping
from prefetch._processes.wire.pickling import Packer, unpack
from tests import support
from tests.light import Computed
from tests.support import read


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def pids_in(folder, count):
    support.wait_until(lambda: len(os.listdir(folder)) >= count)
    return [int(name) for name in os.listdir(folder)]


def failing_at(bad, fail, n=12):
    return Computed(n, lambda i: fail() if i in bad else i)


linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def loader(dataset, batch_size=1, workers=2, **options):
    return DataLoader(dataset, batch_size, num_workers=workers, processes=True, **options)


def flat(batches):
    return [x for batch in read(batches) for x in batch]


def packed(value, least=16):
    return unpack(Packer(least).pack(value))


def stored(value, strict=False):
    """A function that makes a worker's copy, and the bytes that the workers would share."""
    arena = shipping.Arena()
    packet = arena.store(value, lambda _: None, strict).packet

    def copy():
        return unpack(packet, np.frombuffer(map_file(arena.descriptor, private=True), np.uint8))[0]

    return copy, os.fstat(arena.descriptor).st_size


def shipped(value, strict=False):
    copy, size = stored(value, strict)
    return copy(), size


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.itself = self


def module_from(source, folder, monkeypatch):
    """A module that workers import by name."""
    name = f"made_{uuid.uuid4().hex}"
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(name)
