"""Lets a stream write its arrays to the memory of another stream that reads it."""

from prefetch._memory.memory import ORDINARY, Memory, WrappedMemory


class ForwardingMemory(WrappedMemory):
    """Ordinary memory until it is given a target.

    It is why `double_buffer(py_prefetch(f))` copies a reused buffer once, straight to staging.
    """

    def __init__(self) -> None:
        super().__init__(ORDINARY)
        self._ahead = 0

    def forward_to(self, target: Memory) -> None:
        self._outer = target
        target.expect_ahead(self._ahead)

    def expect_ahead(self, batches: int) -> None:
        self._ahead = batches
        self._outer.expect_ahead(batches)
