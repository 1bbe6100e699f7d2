"""Arrays and stacks that are laid out by device, since the bus takes only dense memory as it is."""

import math
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any

import numpy as np

from prefetch._memory import buffers
from prefetch._memory.memory import LARGE, Cut, Cuts, Memory, WrappedMemory, copy_each
from prefetch._types import Array, DType, Path, Shape

Place = tuple[Array, int]  # A stack's block, and the row at which a batch lies: `block[:, row]`.


class Pieces:
    """Stands for an array of `shape`, whose part `cuts[i]` is the dense array `block[i]`.

    Only the library's own stages see one, on the way to the devices.
    """

    def __init__(self, shape: Shape, cuts: Cuts, block: Array, place: Place | None = None) -> None:
        self.shape = shape
        self.cuts = cuts
        self.block = block
        self.place = place
        self.dtype = block.dtype
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes = block.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        whole = np.empty(self.shape, self.dtype)
        for cut, piece in zip(self.cuts, self.block):
            whole[index_of(cut)] = piece
        return whole

    def astype(self, dtype: DType) -> Array:
        return np.asarray(self).astype(dtype)

    def fill(self, write: Callable[[slice, Array], None], memory: Memory) -> None:
        """Fills pieces that are equal ranges of rows. `write(rows, out)` writes some rows."""
        length = self.block.shape[1]

        def write_part(part: slice) -> None:
            for i, piece in enumerate(self.block):
                start = max(part.start, i * length)
                stop = min(part.stop, (i + 1) * length)
                if start < stop:
                    write(slice(start, stop), piece[start - i * length : stop - i * length])

        memory.share(write_part, len(self), self.nbytes)

    def sharded(self) -> "Pieces | Array":
        """With the pieces along a new leading axis."""
        if self.place is None:
            return self.block
        cuts = even_cuts(self.block.shape, len(self.block), 0)
        assert cuts is not None
        return Pieces(self.block.shape, cuts, self.block[:, None], self.place)


def join(rows: Sequence[object]) -> Pieces | None:
    """`rows` stacked with no copy, if each was made in its place in one stack."""
    first = rows[0]
    if not isinstance(first, Pieces) or first.place is None:
        return None
    block, _ = first.place
    places = [getattr(row, "place", None) or (None, None) for row in rows]
    if [row for stack, row in places if stack is block] != list(range(block.shape[1])):
        return None
    cuts = tuple((range(len(rows)), *cut) for cut in first.cuts)
    block = block.reshape(*block.shape[:2], *first.block.shape[1:])
    return Pieces((len(rows), *first.shape), cuts, block)


def cut_array(array: Array, cuts: Cuts, dtype: DType, memory: Memory) -> Array:
    """A block with a copy of each of those parts of `array`."""
    block = _empty_block(cuts, dtype, memory)
    copy_each(list(block), [array[index_of(cut)] for cut in cuts], memory)
    return block


def cut_stack(rows: Sequence[Array], cuts: Cuts, dtype: DType, memory: Memory) -> Pieces:
    """A copy of `np.stack(rows)`, which is never made."""
    block = _empty_block(cuts, dtype, memory)
    targets = [row for piece in block for row in piece]
    sources = [rows[i][index_of(cut[1:])] for cut in cuts for i in cut[0]]
    copy_each(targets, sources, memory)
    return Pieces((len(rows), *rows[0].shape), cuts, block)


def even_cuts(shape: Shape, count: int, axis: int) -> Cuts | None:
    """The cuts for `count` equal parts along `axis`, or None if it does not divide."""
    if axis >= len(shape) or shape[axis] % count:
        return None
    whole = tuple(map(range, shape))
    rows = shape[axis] // count
    parts = (range(i * rows, (i + 1) * rows) for i in range(count))
    return tuple((*whole[:axis], part, *whole[axis + 1 :]) for part in parts)


def are_strided(cuts: Cuts, shape: Shape) -> bool:
    """Whether these parts of a dense array would have gaps."""
    lengths = tuple(map(len, cuts[0]))
    first_long = next((axis for axis, length in enumerate(lengths) if length > 1), len(shape))
    return lengths[first_long + 1 :] != shape[first_long + 1 :]


def index_of(cut: Cut) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in cut)


def _empty_block(cuts: Cuts, dtype: DType, memory: Memory) -> Array:
    return memory.empty((len(cuts), *map(len, cuts[0])), dtype)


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
        self._unused_rows: list[_Row] = []
        self._lock = Lock()  # A cancelled pass may still be asking as the next one starts.

    def for_next_batch(self) -> Memory:
        with self._lock:
            if not self._unused_rows:
                blocks = _Blocks(self._outer, self._n)
                self._unused_rows = [_Row(self._outer, blocks, row) for row in range(self._n)]
            return self._unused_rows.pop(0)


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
        if wanted is None or not are_strided(wanted, (n, *shape)):
            return None
        count = len(wanted)
        if wanted != even_cuts((n, *shape), count, 1):
            return None
        self._fields += 1
        block = self._blocks.block(self._fields, (count, n, shape[0] // count, *shape[1:]), dtype)
        cuts = tuple(cut[1:] for cut in wanted)
        return Pieces(shape, cuts, block[:, self._row], (block, self._row))
