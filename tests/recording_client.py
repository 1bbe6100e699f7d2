"""Stands in for a GPU's client, and holds its callers to the rules that a real one has."""

import ctypes
import mmap

import jax
import numpy as np

from prefetch._devices import pinning


class Transfer:
    """What a put returns. As on a GPU, its source is read after the call has returned."""

    def __init__(self, source, is_pinned):
        self.source = source
        self.address = source.ctypes.data
        self.is_pinned = is_pinned
        self.value = None

    def finish(self):
        if self.value is None:
            self.value = self.source.copy()
        return self.value


class RecordingClient:
    """Takes over pinning, and puts of arrays on one device.

    A transfer ends only when it is waited for. Its source is let go only in a later call.
    """

    def __init__(self, monkeypatch, pin_error=None):
        self.pinned = {}
        self.pins = 0
        self.nudges = 0
        self.violations = []
        self.is_stalled = False
        self._pin_error = pin_error
        self._transfers = []
        monkeypatch.setattr(pinning, "client_of", lambda device: self)
        monkeypatch.setattr(jax, "make_array_from_callback", self._put)
        monkeypatch.setattr(jax, "device_put", self._nudge)

    def dma_map(self, address, size):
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
        size = self.pinned.pop(address, None)
        if size is None:
            self.violations.append("unpinned twice")
            return
        ctypes.string_at(address, 1)  # A crash, if it has been unmapped first.
        if any(t.value is None and 0 <= t.address - address < size for t in self._transfers):
            self.violations.append("unpinned during a transfer")

    def ranges(self):
        return list(self.pinned.items())

    def finish_all(self):
        for transfer in list(self._transfers):
            transfer.finish()
        self._let_go()

    def _put(self, shape, sharding, callback):
        self._let_go()
        source = callback((slice(None),) * len(shape))
        is_pinned = any(0 <= source.ctypes.data - start < size for start, size in self.ranges())
        self._transfers.append(Transfer(source, is_pinned))
        return self._transfers[-1]

    def _nudge(self, array, device):
        assert np.asarray(array).nbytes == 1
        self.nudges += 1
        self._let_go()
        if self._transfers and not self.is_stalled:
            self._transfers[0].finish()

    def _let_go(self):
        for transfer in list(self._transfers):
            if transfer.value is not None:
                self._transfers.remove(transfer)
                transfer.source = None
