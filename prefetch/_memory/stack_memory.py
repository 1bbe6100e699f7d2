"""Memory in which a stack is laid out for the devices as it is made."""

import math
from collections.abc import Callable, Hashable
from threading import Lock

import numpy as np

from prefetch._memory import buffers, pieces
from prefetch._memory.memory import LARGE, Cuts, Memory, WrappedMemory
from prefetch._memory.pieces import Pieces, RowOfStack
from prefetch._types import Array, DType, Path, Shape


class CutMemory(WrappedMemory):
    """Tells the stage before how its arrays will be cut, with the answers of `find_cuts`."""

    def __init__(self, outer: Memory, find_cuts: Callable[[Path, Shape], Cuts | None]) -> None:
        super().__init__(outer)
        self._find_cuts = find_cuts

    def for_next_batch(self) -> Memory:
        return self._outer.for_next_batch()

    def cuts_of(self, path: Path, shape: Shape) -> Cuts | None:
        return self._find_cuts(path, shape)


class StackMemory(WrappedMemory):
    """Puts every `n` batches side by side. If one goes missing, the stacks are copied."""

    def __init__(self, outer: Memory, n: int) -> None:
        super().__init__(outer)
        self._n = n
        self._batches = 0
        self._blocks = _Blocks(outer, n)
        self._lock = Lock()  # A cancelled pass may still be asking as the next one starts.

    def for_next_batch(self) -> Memory:
        with self._lock:
            row = _Row(self._outer, self._blocks, self._batches % self._n)
            self._batches += 1
            if self._batches % self._n == 0:
                self._blocks = _Blocks(self._outer, self._n)
            return row


class _Blocks:
    """The arrays of one stack, each made by the first of its batches to need it."""

    def __init__(self, memory: Memory, n: int) -> None:
        self._memory = memory
        self.n = n
        self._made: dict[Hashable, Array] = {}
        self._lock = Lock()

    def block(self, field: int, shape: Shape, dtype: DType) -> Array:
        key = (field, tuple(shape), dtype)
        with self._lock:
            if key not in self._made:
                self._made[key] = self._memory.empty(shape, dtype)
                buffers.offer_rows(self._made[key])
            return self._made[key]


class _Row(WrappedMemory):
    """One batch's part of a stack. Its fields are told apart by the order that they are made in."""

    is_for_stack = True

    def __init__(self, outer: Memory, blocks: _Blocks, row: int) -> None:
        super().__init__(outer)
        self._blocks = blocks
        self._row = row
        self._fields = 0

    def empty(self, shape: Shape, dtype: DType) -> Array:
        dtype = np.dtype(dtype)
        if math.prod(shape) * dtype.itemsize < LARGE:
            return super().empty(shape, dtype)
        self._fields += 1
        own: Array = self._blocks.block(self._fields, (self._blocks.n, *shape), dtype)[self._row]
        return own

    def empty_pieces(self, path: Path, shape: Shape, dtype: DType) -> Pieces | None:
        n = self._blocks.n
        if n * math.prod(shape) * dtype.itemsize < LARGE:
            return None
        wanted = self._outer.cuts_of(path, (n, *shape))
        if wanted is None or not pieces.are_strided(wanted, (n, *shape)):
            return None
        count = len(wanted)
        if wanted != pieces.even_cuts((n, *shape), count, 1):
            return None
        self._fields += 1
        block = self._blocks.block(self._fields, (count, n, shape[0] // count, *shape[1:]), dtype)
        cuts = tuple(cut[1:] for cut in wanted)
        return Pieces(shape, cuts, block[:, self._row], RowOfStack(block, self._row))
