"""Stands in for a GPU's client, and holds its callers to the rules that a real one has."""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref

import jax
import numpy as np

from prefetch._devices import pinning
from prefetch._devices.staging import StagingMemory
from prefetch._memory import buffers
from prefetch._memory.memory import LARGE, Memory

_clients = weakref.WeakSet()
os.register_at_fork(after_in_parent=lambda: [client.after_fork() for client in _clients])


class Shard:
    """One device's part of a put. XLA sends it as it is only if it is dense and all pinned."""

    def __init__(self, index, source, ranges):
        self.index = index
        self.source = source
        self.address = source.ctypes.data
        self.nbytes = source.nbytes
        # Unlike NumPy's flags, this counts the axes of length 1.
        dense = (source.itemsize * math.prod(source.shape[i + 1 :]) for i in range(source.ndim))
        self.is_dense = source.strides == tuple(dense)
        self.is_pinned = self.is_dense and any(
            start <= self.address and self.address + self.nbytes <= start + size
            for start, size in ranges
        )

    def read(self, old_pages):
        for start, pages in old_pages.items():
            if self.is_pinned and 0 <= self.address - start < len(pages):
                return np.ndarray(self.source.shape, self.source.dtype, pages, self.address - start)
        return self.source


class Transfer:
    """What a put returns. As on a GPU, its source is read after the call has returned."""

    def __init__(self, shape, shards, old_pages):
        self.shape = shape
        self.shards = shards
        self.address = shards[0].address
        self.is_pinned = all(shard.is_pinned for shard in shards)
        self.value = None
        self.promised = None
        self._old_pages = old_pages

    def finish(self):
        if self.value is None:
            self.value = self.assemble(self._old_pages)
        return self.value

    def assemble(self, old_pages):
        whole = np.empty(self.shape, self.shards[0].source.dtype)
        for shard in self.shards:
            whole[shard.index] = shard.read(old_pages)
        return whole


class RecordingClient:
    """Takes over pinning and puts, on one host.

    A transfer ends only when it is waited for. Its source is let go only in a later call. After a
    fork, it goes on reading the old pages of a private mapping that it has pinned.

    With `lag`, a put returns a real array for a step to use, and ends that many puts later. If it
    then reads other bytes than the array has, that is a violation.

    Attributes:
        pins: How many calls have tried to pin.
        unpins: How many have unpinned, each of which may stall a GPU.
        puts: How many arrays of `large` bytes or more have been put,
        restaged: and how many of those XLA would have copied first.
    """

    platform = "gpu"

    def __init__(self, monkeypatch, pin_error=None, *, lag=None, large=LARGE):
        self.pinned = {}
        self.pins = 0
        self.unpins = 0
        self.puts = 0
        self.restaged = 0
        self.nudges = 0
        self.violations = []
        self.is_stalled = False
        self._pin_error = pin_error
        self._lag = lag
        self._large = large
        self._transfers = []
        self._old_pages = {}
        self._lock = threading.RLock()
        self._real_put = jax.make_array_from_callback
        self._real_device_put = jax.device_put
        _clients.add(self)
        monkeypatch.setattr(pinning, "client_of", lambda device: self)
        monkeypatch.setattr(buffers, "_spares", weakref.WeakValueDictionary())
        monkeypatch.setattr(jax, "make_array_from_callback", self._put)
        monkeypatch.setattr(jax, "device_put", self._device_put)

    def dma_map(self, address, size):
        with self._lock:
            self.pins += 1
        if self._pin_error:
            raise self._pin_error
        if address % mmap.PAGESIZE or size % mmap.PAGESIZE:
            self.violations.append("pinned part of a page")
        if any(
            address < start + length and start < address + size for start, length in self.ranges()
        ):
            self.violations.append("pinned twice")
        self.pinned[address] = size

    def dma_unmap(self, address):
        self.unpins += 1
        size = self.pinned.pop(address, None)
        self._old_pages.pop(address, None)
        if size is None:
            self.violations.append("unpinned twice")
            return
        ctypes.string_at(address, 1)  # A crash, if it has been unmapped first.
        unread = [s for t in self._transfers.copy() if t.value is None for s in t.shards]
        if any(0 <= shard.address - address < size for shard in unread):
            self.violations.append("unpinned during a transfer")

    def after_fork(self):
        for start, size in self.ranges():
            if is_copied_on_write(start):
                self._old_pages.setdefault(start, ctypes.string_at(start, size))

    def ranges(self):
        return list(self.pinned.copy().items())

    def finish_all(self):
        with self._lock:
            self._finish(self._transfers)
            self._let_go()

    def _put(self, shape, target, callback):
        sharding = getattr(target, "sharding", target)
        if sharding is not target and not jax.sharding.get_abstract_mesh().empty:
            self.violations.append("applied a layout under a mesh")
        indices = sharding.addressable_devices_indices_map(shape).values()
        with self._lock:
            self._let_go()
            shards = [Shard(i, np.asarray(callback(i)), self.ranges()) for i in indices]
            transfer = Transfer(shape, shards, self._old_pages)
            self._transfers.append(transfer)
            if sum({shard.address: shard.nbytes for shard in shards}.values()) >= self._large:
                self.puts += 1
                self.restaged += not transfer.is_pinned
            if self._lag is None:
                return transfer
            transfer.promised = transfer.assemble({})
            self._finish(self._transfers[: -self._lag])
            return self._real_put(shape, target, transfer.promised.copy().__getitem__)

    def _device_put(self, array, *args, **kwargs):
        if not (isinstance(array, np.ndarray) and array.nbytes == 1):
            return self._real_device_put(array, *args, **kwargs)
        with self._lock:
            self.nudges += 1
            self._let_go()
            if not self.is_stalled:
                self._finish(self._transfers[:1])

    def _finish(self, transfers):
        for transfer in list(transfers):
            value = transfer.finish()
            if transfer.promised is not None and value.tobytes() != transfer.promised.tobytes():
                self.violations.append("read other bytes than were put")

    def _let_go(self):
        for transfer in list(self._transfers):
            if transfer.value is not None:
                self._transfers.remove(transfer)
                for shard in transfer.shards:
                    shard.source = None


def recycle_imports(monkeypatch):
    """Stands in for the allocator of torch or CuPy, which reuses a block as soon as it is freed.

    XLA frees an imported block when its array dies, and waits for a copy but not for a kernel. So
    this import spoils its block at once: only `device_put(may_alias=False)` gets the real data.
    """
    data = {}
    real_put = jax.device_put

    def from_dlpack(array):
        view = real_put(np.full_like(array, 77))
        data[id(view)] = view, np.array(array)
        return view

    def device_put(array, *args, **kwargs):
        if id(array) in data and kwargs.get("may_alias") is False:
            array = data[id(array)][1]
        return real_put(array, *args, **kwargs)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.numpy, "from_dlpack", from_dlpack)
    monkeypatch.setattr(jax, "device_put", device_put)


def is_copied_on_write(address):
    """Whether a fork would part this process from the page. Only Linux can say."""
    if sys.platform != "linux":
        return False
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, permissions, *_ = line.split()
            if address in range(*(int(end, 16) for end in span.split("-"))):
                return permissions.endswith("p")
    raise AssertionError("Pinned memory has been unmapped.")


def count_copies(monkeypatch):
    """The bytes in each large array that the library writes in this process."""
    sizes = []
    for kind in (Memory, StagingMemory):

        def empty(memory, shape, dtype, real=kind.empty):
            array = real(memory, shape, dtype)
            if array.nbytes >= LARGE:
                sizes.append(array.nbytes)
            return array

        monkeypatch.setattr(kind, "empty", empty)
    return sizes


def stage_everything(monkeypatch):
    """Sends arrays of any size down the path for large ones."""
    for name, module in list(sys.modules.items()):
        for limit in ("LARGE", "_WORTH_ALIGNING") if name.startswith("prefetch.") else ():
            if hasattr(module, limit):
                monkeypatch.setattr(module, limit, 1)
