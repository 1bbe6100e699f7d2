"""The host memory that large arrays pass through on their way to the devices."""

import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from threading import Lock
from typing import Any

import jax
import numpy as np

from prefetch._cores import usable_cores
from prefetch._devices import pinning
from prefetch._memory import buffers
from prefetch._memory.memory import LARGE, Memory, RunParts
from prefetch._memory.shared_files import FileBuffer
from prefetch._types import Array, DType, Shape

_BYTES_PER_THREAD = 4 * 2**20  # With less, waking a thread costs more than it saves.
_LONGEST_WAIT = 1.0
_NUDGE_INTERVAL = 0.001
_MOST_BORROWED = 6


class StagingMemory(Memory):
    """The staging buffers of one stream. Any thread may use them.

    It holds at most 1 GiB, or four batches if that is more, and beyond that gives ordinary memory.
    Only the library's own stages may use it, since its arrays are sent with no further copy.

    Args:
        run_parts: Runs some functions side by side, and returns when all have.
        is_cancelled: Whether the stream has been stopped.
        device: The accelerator to pin the buffers for, if there is one.
        keepers: Pinned buffers serve later streams for as long as any of these is alive.
        count: Called with the size of each large array that is sent, and whether it was pinned.
    """

    feeds_device = True

    def __init__(
        self,
        run_parts: RunParts,
        is_cancelled: Callable[[], bool],
        device: Any = None,
        keepers: Iterable[object] = (),
        count: Callable[[int, bool], None] | None = None,
    ) -> None:
        self._run_parts = run_parts
        self._is_cancelled = is_cancelled
        self._cores = usable_cores()
        self._device = device
        self._count = count
        self._pins = device is not None  # Until an attempt fails.
        self._spares = buffers.Spares()
        if self._pins:
            self._spares = buffers.spares_for(pinning.client_of(device), [self, *keepers])
            buffers.spares_for(FileBuffer, [self, *keepers])
        find_buffer = partial(_find_buffer, self._spares, device)
        self._pool = buffers.BufferPool(find_buffer, buffers.MAX_BYTES)
        self._ahead = 0
        self._lock = Lock()
        # The pinned arrays that JAX may still be reading.
        self._in_flight: list[weakref.ref[Any]] = []
        # The same for the buffers of worker processes, by their ids. Only `prepare` uses it.
        self._borrowed: dict[int, list[weakref.ref[Any]]] = {}

    def empty(self, shape: Shape, dtype: DType) -> Array:
        dtype = np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        block = self._take(nbytes) if nbytes >= LARGE else None
        if block is None:
            return super().empty(shape, dtype)
        self._pinned_buffer_of(block)  # Now, so that it outlasts the stream even if never sent.
        return np.ndarray(shape, dtype, block)

    def share(self, work: Callable[[slice], None], rows: int, nbytes: int) -> None:
        count = min(self._cores, nbytes // _BYTES_PER_THREAD, rows)
        if count < 2:
            work(slice(0, rows))
            return
        edges = [rows * i // count for i in range(count + 1)]
        self._run_parts([partial(work, slice(*ends)) for ends in itertools.pairwise(edges)])

    def expect_batch(self, sizes: Sequence[int]) -> None:
        """Raises the pool's bound, if needed, for a batch with arrays of these sizes in bytes."""
        self._pool.expect_batch([size for size in sizes if size >= LARGE], self._ahead)

    def expect_ahead(self, batches: int) -> None:
        self._ahead = max(self._ahead, batches)

    def has_lent(self, array: Array) -> bool:
        return self._pool.owns(buffers.buffer_of(array))

    def would_speed_up(self, array: Array) -> bool:
        """Whether JAX would copy a large array, on one thread, that could be staged by several."""
        buffer = buffers.buffer_of(array)
        return self._pins and (buffer is None or not buffer.is_shared)

    def prepare(self, array: Array) -> Array:
        """The view of a private array to hand to JAX, pinned if it lies in a buffer."""
        buffer = self._pinned_buffer_of(array)
        if self._count and array.nbytes >= LARGE:
            self._count(array.nbytes, buffer is not None)
        if buffer is None:
            return array
        view, held_by_jax = buffers.tracked_view(array)
        if not self._pool.owns(buffer):
            self._wait_to_borrow(buffer)
            self._borrowed.setdefault(id(buffer), []).append(held_by_jax)
            return view
        with self._lock:
            self._forget_finished()
            self._in_flight.append(held_by_jax)
        return view

    def close(self) -> None:
        """Leaves the pinned buffers to later streams, and frees the others. It never blocks."""
        self._spares.keep(self._pool.close(), self._pool.max_bytes)

    def _pinned_buffer_of(self, array: Array) -> buffers.Buffer | None:
        buffer = None if self._device is None else buffers.buffer_of(array)
        if buffer is None or not buffer.is_shared:
            return None
        buffer.pin(partial(pinning.pin, self._device))
        self._pins = buffer.is_pinned
        return buffer if buffer.is_pinned else None

    def _take(self, nbytes: int) -> Array | None:
        """A free buffer. At the bound, it waits a little for transfers that would free one."""
        for _ in self._polls():
            with self._lock:
                self._forget_finished()
                awaited = bool(self._in_flight)
            try:
                block = self._pool.take(nbytes)
            except OSError:  # No more mappings are allowed.
                return None
            if block is not None or not awaited:
                return block
        with self._lock:
            self._in_flight.clear()  # JAX is keeping them, so never wait for them again.
        return None

    def _wait_to_borrow(self, buffer: buffers.Buffer) -> None:
        """A loop that runs ahead would use up the workers' buffers, and its batches be copied."""
        for _ in self._polls():
            self._borrowed = {
                key: views
                for key, views in self._borrowed.items()
                if any(view() is not None for view in views)
            }
            if len(self._borrowed) < _MOST_BORROWED or id(buffer) in self._borrowed:
                return
        self._borrowed = {}  # JAX is keeping them, so never wait for them again.

    def _polls(self) -> Iterator[None]:
        """Yields now, and after each nudge until the wait times out or is cancelled."""
        deadline = time.monotonic() + _LONGEST_WAIT
        yield
        while not self._is_cancelled() and time.monotonic() <= deadline:
            time.sleep(_NUDGE_INTERVAL)
            _nudge(self._device)
            yield

    def _forget_finished(self) -> None:
        self._in_flight = [view for view in self._in_flight if view() is not None]


def _find_buffer(spares: buffers.Spares, device: Any, least: int, most: int) -> buffers.Buffer:
    spare = spares.take(least, most)
    if spare is None and spares:  # The transfers of the previous stream may have ended by now.
        _nudge(device)
        spare = spares.take(least, most)
    return spare or buffers.new_buffer(least, is_shared=device is not None)


def _nudge(device: Any) -> None:
    """JAX lets go of the source of a finished transfer only during a later call."""
    with jax.transfer_guard_host_to_device("allow"):
        jax.device_put(np.zeros(1, np.uint8), device)
