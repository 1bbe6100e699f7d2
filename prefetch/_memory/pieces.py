"""An array that is laid out by device, since the bus takes only dense memory as it is."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch._memory.memory import Cut, Cuts, Memory, copy_each
from prefetch._types import Array, DType, Shape


class RowOfStack(NamedTuple):
    """Where a batch lies in the block of a stack: at `block[:, row]`."""

    block: Array
    row: int


class Pieces:
    """Stands for an array of `shape`, whose part `cuts[i]` is the dense array `block[i]`.

    Only the library's own stages see one, on the way to the devices.
    """

    def __init__(
        self, shape: Shape, cuts: Cuts, block: Array, place: RowOfStack | None = None
    ) -> None:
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
    block = first.place.block
    places = [getattr(row, "place", None) for row in rows]
    if [x.row if x and x.block is block else None for x in places] != list(range(block.shape[1])):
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
