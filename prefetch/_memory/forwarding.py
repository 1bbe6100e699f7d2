"""Lets a stream write its arrays to the memory of another stream that reads it."""

from collections.abc import Callable

from prefetch._memory.memory import ORDINARY, Memory
from prefetch._types import Array, DType, Shape


class ForwardingMemory(Memory):
    """Ordinary memory until it is given a target.

    It is why `double_buffer(py_prefetch(f))` copies a reused buffer once, straight to staging.
    """

    def __init__(self) -> None:
        self._target = ORDINARY
        self._ahead = 0

    def forward_to(self, target: Memory) -> None:
        self._target = target
        target.expect_ahead(self._ahead)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._target.empty(shape, dtype)

    def share(self, work: Callable[[slice], None], rows: int, nbytes: int) -> None:
        self._target.share(work, rows, nbytes)

    def expect_ahead(self, batches: int) -> None:
        self._ahead = batches
        self._target.expect_ahead(batches)
