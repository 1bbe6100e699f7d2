"""Which records make up each batch, as plain data."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch._loader.weighting import Weights
from prefetch._state import draws
from prefetch._types import Array

# Indices are computed for this many rows at once, since one batch's worth is mostly overhead.
_BLOCK_ROWS = 8192


class Rows(NamedTuple):
    """The records of one batch.

    Attributes:
        epoch: The epoch that they belong to.
        indices: Those to read: at least one. Only planned ones are an array.
        real: How many of them count. 0 on a host with no rows of its own, which reads padding.
        size: How many rows the batch has if it is padded.
        examples: The records themselves, where an iterable dataset has already given them.
        repeats: For each, a number that gives a repeated index new random numbers, or 0.
        start: For a planned batch, where the global batch starts in its epoch.
        failed: The errors of those that are not to be read again, by their place in `indices`.
    """

    epoch: int
    indices: Any
    real: int
    size: int
    examples: list[Any] | None = None
    repeats: Sequence[int] | None = None
    start: int | None = None
    failed: Mapping[int, Exception] | None = None

    def key(self, row: int) -> tuple[object, ...]:
        """What the random numbers of one record depend on, besides the seed."""
        key = (self.epoch, built_in(self.indices[row]))
        if self.repeats is not None and self.repeats[row]:
            return (*key, self.repeats[row])
        return key


@dataclasses.dataclass(frozen=True)
class Plan:
    """Any host's rows of any global batch, computed from its position alone.

    Attributes:
        length: The number of examples in an epoch.
    """

    length: int
    seed: int
    shuffle: bool
    weights: Weights | None
    host_count: int

    def rows(self, epoch: int, starts: range, size: int, host: int) -> Iterator[Rows]:
        """For the global batches of `size` that begin at `starts`."""
        share = size // self.host_count
        width = min(share, self.length)  # A batch may be far larger than the data.
        order = self._order(epoch)
        block = max(1, _BLOCK_ROWS // share)
        for first in range(0, len(starts), block):
            some = starts[first : first + block]
            own_starts = np.minimum(
                np.fromiter(some, np.int64) + min(host * share, self.length), self.length
            )
            # Past the end, every host pads with the epoch's last example.
            positions = np.minimum(own_starts[:, None] + np.arange(width), self.length - 1)
            indices = order(positions.ravel()).reshape(-1, width)
            reals = np.clip(self.length - own_starts, 0, width).tolist()
            for i, start, real in zip(itertools.count(), some, reals):
                repeats = None if self.weights is None else (positions[i] + 1).tolist()
                yield Rows(epoch, indices[i, : real or 1], real, share, None, repeats, start)

    def _order(self, epoch: int) -> draws.Permutation:
        weights = self.weights
        if weights is not None:
            key = draws.make_key("weights", self.seed, epoch)
            return lambda positions: weights.pick(draws.uniform(key, positions))
        if self.shuffle:
            return draws.permutation(draws.make_key("order", self.seed, epoch), self.length)
        return _in_order


def _in_order(positions: Array) -> Array:
    return positions


def built_in(index: Any) -> Any:
    """An index as built-in values, whose `repr` does not depend on a library or its version."""
    if type(index) is int:
        return index
    if isinstance(index, list | tuple):
        return [built_in(each) for each in index]
    if hasattr(index, "tolist"):
        return index.tolist()
    return operator.index(index) if hasattr(index, "__index__") else index


def some_of(indices: Any, most: int = 64) -> str:
    text = str(built_in(list(indices[:most])))
    return f"{text} and more" if len(indices) > most else text
