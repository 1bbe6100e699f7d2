"""Where the library's own arrays are written."""

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np

from prefetch._types import AnyArray, Array, DType, Path, Shape

RunParts = Callable[[Sequence[Callable[[], None]]], None]

Cut = tuple[range, ...]  # One device's part of an array: its range along each axis.
Cuts = tuple[Cut, ...]

# JAX on CPU takes a buffer at such an address as the device's memory, with no copy.
_ALIGNMENT = 64

# Bytes from which an array is worth a buffer that is pinned and used again.
LARGE = 2**20

# A copy is cut along its first axis of this length, since that gives each thread the longest runs.
_ROWS_TO_SHARE = 32


class Memory:
    """Ordinary aligned memory, filled by one thread."""

    feeds_device: bool = False
    by_dlpack: bool = False  # Whether other libraries' arrays on a GPU should stay there.
    is_for_stack: bool = False

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """A new array that nobody else holds."""
        dtype = np.dtype(dtype)
        block = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))  # Faster than `.ctypes`.
        return np.ndarray(shape, dtype, block, -address % _ALIGNMENT)

    def share(self, work: Callable[[slice], None], rows: int, nbytes: int) -> None:
        """Runs `work`, which writes `nbytes` in all, on slices that cover `range(rows)`."""
        work(slice(0, rows))

    def expect_ahead(self, batches: int) -> None:
        """Says that buffers may hold this many more batches, on their way to the devices."""

    def for_next_batch(self) -> "Memory":
        """Where to write one batch. The producer calls this once for each batch, in order."""
        return self

    def cuts_of(self, path: Path, shape: Shape) -> Cuts | None:
        """The parts in which the devices will take this array of a batch, if that is known."""
        return None

    def empty_pieces(self, path: Path, shape: Shape, dtype: DType) -> AnyArray | None:
        """`Pieces` for an array of a batch, if the devices will share the rows of its stack."""
        return None


ORDINARY = Memory()


class WrappedMemory(Memory):
    """Takes its arrays and its threads from `outer`, and lays nothing out by device."""

    def __init__(self, outer: Memory) -> None:
        self.feeds_device = outer.feeds_device
        self.by_dlpack = outer.by_dlpack
        self._outer = outer

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._outer.empty(shape, dtype)

    def share(self, work: Callable[[slice], None], rows: int, nbytes: int) -> None:
        self._outer.share(work, rows, nbytes)

    def expect_ahead(self, batches: int) -> None:
        self._outer.expect_ahead(batches)


def copy_into(target: Array, source: Array, memory: Memory) -> None:
    """Copies an array to another of the same shape, on as many threads as `memory` has."""
    if target.nbytes < LARGE:
        target[...] = source
        return
    # pmap's layout on one device has a single row, which threads could not share.
    if target.flags.c_contiguous and source.flags.c_contiguous:
        target = target.reshape(-1)
        source = source.reshape(-1)
    copy_each([target], [source], memory)


def copy_each(targets: Sequence[Array], sources: Sequence[Array], memory: Memory) -> None:
    """Copies arrays of one shape. Each thread takes the same part of every one."""
    shape = targets[0].shape
    axis = next((i for i, n in enumerate(shape) if n >= _ROWS_TO_SHARE), int(np.argmax(shape)))

    def copy_part(part: slice) -> None:
        index = (*[slice(None)] * axis, part)
        for target, source in zip(targets, sources, strict=True):
            np.copyto(target[index], source[index], casting="unsafe")

    memory.share(copy_part, shape[axis], len(targets) * targets[0].nbytes)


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
