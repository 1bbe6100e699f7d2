"""Large blocks of memory that are used again, but only once every view of them has gone."""

import collections
import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from threading import Lock
from typing import Any

import numpy as np

from prefetch._types import Array

# Given an address and a size, pins them and returns what undoes that. None if it cannot.
Pin = Callable[[int, int], Callable[[], None] | None]

MAX_BYTES = 2**30
MIN_BATCHES = 4


class Buffer:
    """A mapping that is lent as one array at a time.

    Only a shared one is ever pinned. After a fork, a write would move a private page, and on some
    kernels the device would go on reading the old one.

    Attributes:
        is_retired: Whether a forked child may hold what is in it, so that it is never lent again.
    """

    def __init__(self, mapping: Any, *, is_shared: bool = True) -> None:
        self.mapping = mapping
        self.size = len(mapping)
        self.is_shared = is_shared
        self.is_pinned = False
        self._bytes = np.frombuffer(mapping, np.uint8)  # While this lives, it cannot be closed.
        self._lease: weakref.ref[_Lease] | None = None
        self._lending = Lock()
        self._pin_once = Lock()
        self.is_retired = False

    def lend(self) -> Array:
        """All its bytes. The buffer is in use until this array and every view of it have gone."""
        block = self.lend_if_free()
        if block is None:
            raise RuntimeError("This buffer is still in use.")
        return block

    def lend_if_free(self) -> Array | None:
        with self._lending:  # A closing pool and the next one may both ask for it.
            if not self.is_free() or self.is_retired:
                return None
            lease = _Lease(self, self._bytes)
            self._lease = weakref.ref(lease)
        return np.asarray(lease)

    def is_free(self) -> bool:
        return self._lease is None or self._lease() is None

    def pin(self, pin: Pin) -> None:
        """Pins the buffer for the rest of its life. Only the first call tries."""
        if not self.is_shared or not self._pin_once.acquire(blocking=False):
            return
        unpin = pin(address_of(self._bytes), self.size)
        if unpin is not None:
            self.is_pinned = True
            finalizer = weakref.finalize(self, _unpin, unpin, os.getpid(), self._bytes)
            finalizer.atexit = False  # A transfer may still be reading it.


class _Window:
    """Stands between an array and views of it. NumPy keeps it alive as long as any of them."""

    def __init__(self, array: Array) -> None:
        self.base = array
        self.__array_interface__ = array.__array_interface__


class _Lease(_Window):
    def __init__(self, buffer: Buffer, array: Array) -> None:
        super().__init__(array)
        self.buffer = buffer
        self.offers_rows = False
        self.joined: list[range] = []


def new_buffer(size: int, *, is_shared: bool = False) -> Buffer:
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if is_shared else mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)  # As NumPy does: far fewer page faults.
    return Buffer(mapping, is_shared=is_shared)


class BufferPool:
    """Lends buffers to any thread. It holds at most `max_bytes`, or four batches if that is more.

    Args:
        find_buffer: Gives a free buffer, from the least size that it must have and the most.
        max_bytes: The bound.
        one_size: Whether every loan is for the same thing, so that a smaller buffer is outgrown.

    Attributes:
        dropped: How many buffers it has released.
    """

    def __init__(
        self,
        find_buffer: Callable[[int, int], Buffer] = lambda least, _: new_buffer(least),
        max_bytes: int = MAX_BYTES,
        *,
        one_size: bool = False,
    ) -> None:
        self.max_bytes = self._least_bytes = max_bytes
        self.dropped = 0
        self._find_buffer = find_buffer
        self._one_size = one_size
        # Each buffer, with the size that it was found for. None once it is closed.
        self._buffers: dict[Buffer, int] | None = {}
        # A weak reference reports each return, so a loan costs O(1) in the number that are out.
        self._lent: dict[weakref.ref[Any], Buffer] = {}
        self._ended: collections.deque[weakref.ref[Any]] = collections.deque()
        self._free: list[Buffer] = []
        self._bytes = 0
        self._lock = Lock()

    def take(self, nbytes: int) -> Array | None:
        """`nbytes` bytes at the start of a free buffer, or None if the bound has been reached."""
        self.expect_batch([nbytes])
        block = self.lend(nbytes)
        return None if block is None else block[:nbytes]

    def lend(self, nbytes: int, prefer: Callable[[Any], bool] = lambda _: False) -> Array | None:
        """All of a buffer with room for `nbytes`: a pinned one if it can, then one to `prefer`."""
        with self._lock:
            buffers = self._buffers
            if buffers is None:
                return None
            self._collect(buffers)
            buffer = self._choose(buffers, nbytes, prefer)
            block = None if buffer is None else buffer.lend_if_free()
            if buffer is not None and block is not None:
                self._lent[weakref.ref(_lease_of(block), self._ended.append)] = buffer
            if self._buffers is None:
                self.close()
            return block

    def expect_batch(self, sizes: Sequence[int], ahead: int = 0) -> None:
        """Makes room for four batches with arrays of these sizes, and for `ahead` more."""
        batch = sum(map(size_class, sizes))
        with self._lock:
            usual = max(self._least_bytes, MIN_BATCHES * batch)
            self.max_bytes = max(self.max_bytes, usual + ahead * batch)

    def owns(self, buffer: Buffer | None) -> bool:
        return buffer in (self._buffers or ())

    def buffers(self) -> list[Any]:
        return list((self._buffers or {}).copy())

    def in_use(self) -> int:
        return len(self._lent) - len(self._ended)

    def trim(self, most_free: int) -> None:
        """Pinned buffers stay, or every epoch would pin them again."""
        with self._lock:
            buffers = self._buffers or {}
            self._collect(buffers)
            for buffer in self._free[::-1][most_free:]:
                if not buffer.is_pinned:
                    self._drop(buffers, buffer)

    def close(self) -> list[Buffer]:
        """Lends no more, and gives up its buffers. One that is in use lasts with its views."""
        buffers = self.buffers()
        self._buffers = None  # With no lock, since a finalizer may call this inside `lend`.
        self._lent = {}
        self._free = []
        return buffers

    def _collect(self, buffers: dict[Buffer, int]) -> None:
        while self._ended:
            buffer = self._lent.pop(self._ended.popleft(), None)
            if buffer is not None:
                self._free.append(buffer)
                if buffer.is_retired:
                    self._drop(buffers, buffer)

    def _choose(
        self, buffers: dict[Buffer, int], nbytes: int, prefer: Callable[[Any], bool]
    ) -> Buffer | None:
        free = self._free
        size = size_class(nbytes)
        room = self.max_bytes - self._bytes
        # A buffer for far larger arrays is left for them, while there is room.
        fitting = [b for b in free if b.size >= nbytes and (buffers[b] <= 2 * size or room < size)]
        if fitting:
            best = min(fitting, key=lambda b: (not b.is_pinned, not prefer(b), b.size))
            free.remove(best)
            return best
        if room + sum(buffer.size for buffer in free) < size:
            return None
        for buffer in free[::-1]:
            is_outgrown = self._one_size and buffer.size < nbytes
            if is_outgrown or self.max_bytes - self._bytes < size:
                self._drop(buffers, buffer)
        found = self._find_buffer(size, self.max_bytes - self._bytes)
        buffers[found] = size
        self._bytes += found.size
        return found

    def _drop(self, buffers: dict[Buffer, int], buffer: Buffer) -> None:
        self._free = [each for each in self._free if each is not buffer]
        buffers.pop(buffer, None)
        self._bytes -= buffer.size
        self.dropped += 1


class Spares:
    """Pinned buffers that a pool has given up, kept for later pools.

    Pinning is slow, and unpinning may wait for the device with the GIL held. There is no lock,
    since a finalizer may close a pool at any moment.
    """

    def __init__(self) -> None:
        self._buffers: dict[Buffer, bool] = {}  # The oldest first.
        self._max_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def keep(self, buffers: Sequence[Buffer], max_bytes: int) -> None:
        """Adds the pinned ones. The oldest go, beyond the largest `max_bytes` so far."""
        self._buffers.update({buffer: True for buffer in buffers if buffer.is_pinned})
        room = self._max_bytes = max(self._max_bytes, max_bytes)
        for buffer in reversed(self._buffers.copy()):
            room -= buffer.size
            if room < 0:
                self._buffers.pop(buffer, False)

    def take(self, least: int, most: int) -> Buffer | None:
        """The smallest free buffer with a size in that range."""
        for buffer in sorted(self._buffers.copy(), key=lambda buffer: buffer.size):
            if least <= buffer.size <= most and buffer.is_free() and not buffer.is_retired:
                if self._buffers.pop(buffer, False):  # Atomic, so one thread wins.
                    return buffer
        return None


# By process, since a forked child would write to the memory that its parent is sending.
_spares: weakref.WeakValueDictionary[tuple[int, object], Spares] = weakref.WeakValueDictionary()
_kept: weakref.WeakKeyDictionary[object, set[Spares]] = weakref.WeakKeyDictionary()


def spares_for(kind: object, keepers: Iterable[object] = ()) -> Spares:
    """This process's spare buffers of one kind. They live as long as any keeper does."""
    spares = _spares.setdefault((os.getpid(), kind), Spares())
    for keeper in keepers:
        _kept.setdefault(keeper, set()).add(spares)
    return spares


def size_class(nbytes: int) -> int:
    """`nbytes` rounded up by at most a quarter, and to whole pages, so that like sizes are one."""
    step = max(2 ** nbytes.bit_length() // 8, mmap.PAGESIZE)
    return max(-(-nbytes // step), 1) * step


def address_of(array: Array) -> int:
    return array.ctypes.data


def buffer_of(array: Array) -> Buffer | None:
    """The buffer that `array` is a view of."""
    lease = _lease_of(array)
    return None if lease is None else lease.buffer


def tracked_view(array: Array) -> tuple[Array, weakref.ref[Any]]:
    """A view of `array`, and a reference that dies with the last view made from that one."""
    window = _Window(array.view(f"V{array.itemsize}"))  # The interface cannot name bfloat16.
    return np.asarray(window).view(array.dtype), weakref.ref(window)


def offer_rows(array: Array) -> None:
    """Promises that each row in this loan of a buffer goes to one collation or stack alone."""
    lease = _lease_of(array)
    if lease is not None:
        lease.offers_rows = True


def stack_in_place(rows: Sequence[Array]) -> Array | None:
    """`rows` stacked with no copy, if they are on offer and lie one after another."""
    first = rows[0]
    lease = _lease_of(first)
    if lease is None or not lease.offers_rows:
        return None
    start = address_of(first)
    for i, row in enumerate(rows):
        alike = row.shape == first.shape and row.dtype == first.dtype and row.flags.c_contiguous
        if not alike or address_of(row) != start + i * first.nbytes or _lease_of(row) is not lease:
            return None
    span = range(start, start + len(rows) * first.nbytes)
    # Rows of a batch that has been delivered belong to whoever holds that batch.
    if any(span.start < old.stop and old.start < span.stop for old in lease.joined):
        return None
    lease.joined.append(span)
    offset = start - address_of(lease.base)
    return np.ndarray((len(rows), *first.shape), first.dtype, np.asarray(lease), offset)


def _lease_of(array: Array) -> _Lease | None:
    owner: object = array
    while owner is not None and not isinstance(owner, _Lease):
        if isinstance(owner, memoryview):
            owner = owner.obj
        elif isinstance(owner, np.ndarray | _Window):
            owner = owner.base
        else:
            return None
    return owner


def _unpin(unpin: Callable[[], None], process: int, keep_mapped: Array) -> None:
    if os.getpid() == process:  # A forked child must not call its parent's driver.
        unpin()
