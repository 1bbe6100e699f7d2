"""The host memory that large arrays pass through on their way to the devices."""

import itertools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from prefetch._batch import buffers
from prefetch._batch.memory import LARGE, Memory, RunParts, usable_cores
from prefetch._batch.types import Array, DType, Shape
from prefetch._devices import pinning
from prefetch._locks import Lock

_BYTES_PER_THREAD = 4 * 2**20  # With less, waking a thread costs more than it saves.
_LONGEST_WAIT = 1.0
_NUDGE_INTERVAL = 0.001
_MOST_BORROWED = 6


class StagingMemory(Memory):
    """The buffers of one run of a device stage, for any number of threads.

    It holds at most 1 GiB, or four batches if that is more, and beyond that gives ordinary memory.
    Only the library's own stages may be handed it: what it lends is sent with no further copy.

    Args:
        run_parts: Runs some functions side by side, and returns when all have.
        is_cancelled: Whether the run has been stopped.
    """

    feeds_device = True

    def __init__(self, run_parts: RunParts, is_cancelled: Callable[[], bool]) -> None:
        self._run_parts = run_parts
        self._is_cancelled = is_cancelled
        self._cores = usable_cores()
        self._pool = buffers.BufferPool(max_bytes=buffers.MAX_BYTES)
        self._lock = Lock()
        # For each pinned array that JAX may still be reading, the device that it went to.
        self._in_flight: list[tuple[weakref.ref[Any], Any]] = []
        # The same for the buffers of worker processes, by their ids. Only `prepare` uses it.
        self._borrowed: dict[int, list[weakref.ref[Any]]] = {}

    def empty(self, shape: Shape, dtype: DType) -> Array:
        dtype = np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        block = self._take(nbytes) if nbytes >= LARGE else None
        if block is None:
            return super().empty(shape, dtype)
        return np.ndarray(shape, dtype, block)

    def share(self, work: Callable[[slice], None], rows: int, nbytes: int) -> None:
        count = min(self._cores, nbytes // _BYTES_PER_THREAD, rows)
        if count < 2:
            work(slice(0, rows))
            return
        edges = [rows * i // count for i in range(count + 1)]
        self._run_parts([partial(work, slice(*ends)) for ends in itertools.pairwise(edges)])

    def expect_batch(self, sizes: Sequence[int]) -> None:
        """Tells it the bytes in each array of a batch, which may raise its bound."""
        self._pool.expect_batch([size for size in sizes if size >= LARGE])

    def has_lent(self, array: Array) -> bool:
        return self._pool.owns(buffers.buffer_of(array))

    def prepare(self, array: Array, device: Any) -> Array:
        """The view of a private array to hand to JAX, pinned if it lies in a buffer."""
        buffer = buffers.buffer_of(array)
        if buffer is None:
            return array
        buffer.pin(partial(pinning.pin, device))
        if not buffer.is_pinned:
            return array
        view, held_by_jax = buffers.watched(array)
        if not self._pool.owns(buffer):
            self._wait_to_borrow(buffer, device)
            self._borrowed.setdefault(id(buffer), []).append(held_by_jax)
            return view
        with self._lock:
            self._forget_finished()
            self._in_flight.append((held_by_jax, device))
        return view

    def close(self) -> None:
        """Frees each buffer, at once or when its last batch has gone."""
        self._pool.close()

    def _take(self, nbytes: int) -> Array | None:
        """A free buffer. At the bound, it waits a little for transfers that would free one."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while True:
            with self._lock:
                self._forget_finished()
                awaited = list(self._in_flight)
            try:
                block = self._pool.take(nbytes)
            except OSError:  # No more mappings are allowed.
                return None
            if block is not None or not awaited or self._is_cancelled():
                return block
            if time.monotonic() > deadline:
                with self._lock:
                    self._in_flight.clear()  # They are being kept, so never wait for them again.
                return None
            time.sleep(_NUDGE_INTERVAL)
            _nudge(awaited[0][1])

    def _wait_to_borrow(self, buffer: buffers.Buffer, device: Any) -> None:
        """A loop that runs ahead would use up the workers' buffers, and its batches be copied."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while True:
            self._borrowed = {
                key: views
                for key, views in self._borrowed.items()
                if any(view() is not None for view in views)
            }
            has_room = len(self._borrowed) < _MOST_BORROWED or id(buffer) in self._borrowed
            if has_room or self._is_cancelled():
                return
            if time.monotonic() > deadline:
                self._borrowed = {}  # They are being kept, so never wait for them again.
                return
            time.sleep(_NUDGE_INTERVAL)
            _nudge(device)

    def _forget_finished(self) -> None:
        self._in_flight = [entry for entry in self._in_flight if entry[0]() is not None]


def _nudge(device: Any) -> None:
    """JAX lets go of the source of a finished transfer only during a later call."""
    with jax.transfer_guard_host_to_device("allow"):
        jax.device_put(np.zeros(1, np.uint8), device)
