"""Picks examples by weight, at a cost that does not grow with their number."""

import zlib

import numpy as np

from prefetch._batch import leaves
from prefetch._types import Array


class Weights:
    """The inverse of the cumulative distribution, with a table of where to start looking.

    Attributes:
        digest: Stands for the weights in a saved state.
    """

    def __init__(self, given: object) -> None:
        weights = _checked(given)
        self.count = len(weights)
        self._ends = np.cumsum(weights / weights.max())  # Scaled, so that the sum is finite.
        self._ends /= self._ends[-1]
        self.digest = f"{zlib.crc32(self._ends.astype('<f8', copy=False).data):08x}"
        self._cells = 1 << (self.count - 1).bit_length()  # A power of two, so no product rounds.
        edges = np.arange(self._cells + 1) / self._cells
        firsts = np.searchsorted(self._ends, edges, side="right")
        self._firsts = np.minimum(firsts, self.count - 1).astype(np.min_scalar_type(self.count))

    def pick(self, fractions: Array) -> Array:
        """The example at each fraction, from 0 up to 1, of the total weight."""
        cells = (fractions * self._cells).astype(np.int64)
        low = self._firsts[cells].astype(np.int64)
        high = self._firsts[cells + 1].astype(np.int64)
        unsettled = np.flatnonzero(low < high)
        while unsettled.size:
            middle = (low[unsettled] + high[unsettled]) // 2
            is_beyond = self._ends[middle] <= fractions[unsettled]
            low[unsettled[is_beyond]] = middle[is_beyond] + 1
            high[unsettled[~is_beyond]] = middle[~is_beyond]
            unsettled = unsettled[low[unsettled] < high[unsettled]]
        return low


def _checked(given: object) -> Array:
    array = leaves.as_array(list(given) if isinstance(given, tuple | range) else given)
    if array is None or array.ndim != 1 or array.dtype.kind == "c":
        raise TypeError(
            f"weights must be a list or 1-D array, one for each example, not {given!r:.60}."
        )
    weights = np.asarray(array, np.float64)
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if bad.size:
        raise ValueError(
            f"weights must be finite and not negative, but weights[{bad[0]}] is {weights[bad[0]]}."
        )
    if not weights.any():
        raise ValueError("weights are all 0, so no example can be drawn. Give some a weight.")
    return weights
