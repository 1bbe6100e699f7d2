"""Lays out the batches of a stack side by side as they are made, so that it need not copy them."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from prefetch._batch import buffers
from prefetch._batch.memory import LARGE, Memory
from prefetch._batch.types import Array, DType, Shape
from prefetch._locks import Lock


class _Within(Memory):
    def __init__(self, outer: Memory) -> None:
        self.feeds_device = outer.feeds_device
        self._outer = outer

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._outer.empty(shape, dtype)

    def share(self, work: Callable[[slice], None], rows: int, nbytes: int) -> None:
        self._outer.share(work, rows, nbytes)


class StackMemory(_Within):
    """It takes every `n` batches for one stack. If one goes missing, the stacks are copied."""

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
        self._n = n
        self._made: dict[Hashable, Array] = {}
        self._lock = Lock()

    def block(self, field: int, shape: Shape, dtype: DType) -> Array:
        key = (field, tuple(shape), dtype)
        with self._lock:
            if key not in self._made:
                self._made[key] = self._memory.empty((self._n, *shape), dtype)
                buffers.offer_rows(self._made[key])
            return self._made[key]


class _Row(_Within):
    """One batch's part of a stack. Its fields are told apart by the order that they are made in."""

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
        own: Array = self._blocks.block(self._fields, shape, dtype)[self._row]
        return own
