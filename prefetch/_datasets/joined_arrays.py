"""Gathers the rows of several arrays in one call, as if they lay end to end."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from prefetch._memory.buffers import address_of
from prefetch._types import Array

_IN_CACHE = 2**16  # Bytes.


class JoinedArrays:
    """Arrays that `can_join`. Each row is found by its address, so their number costs nothing."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays = arrays  # The window does not keep them alive.
        first = arrays[0]
        self._row = np.dtype((first.dtype, first.shape[1:]))
        self.row_bytes = self._row.itemsize
        stride = first.strides[0]
        addresses = np.array([address_of(array) for array in arrays])
        lengths = np.array([len(array) for array in arrays])
        lowest = int(addresses.min())
        starts = addresses - lowest
        # The window has a row every `step` bytes, also between the arrays, where nothing may be
        # read. So it must never leave this class.
        self._is_dense = stride == self.row_bytes and not (starts % stride).any()
        step = stride if self._is_dense else 1
        count = int((starts + (lengths - 1) * stride).max()) // step + 1
        layout = {"typestr": f"|V{self.row_bytes}", "shape": (count,), "strides": (step,)}
        interface = {"version": 3, "data": (lowest, True), **layout}
        self._window = np.asarray(SimpleNamespace(__array_interface__=interface))
        self._origins = (starts - (np.cumsum(lengths) - lengths) * stride) // step
        self._steps_per_row = stride // step

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedArrays, (self._arrays,)

    def take(self, which: Array, indices: Array) -> Array:
        """The rows at `indices`, each of which must lie in the array that `which` says."""
        positions = self._origins.take(which)
        if self._is_dense:  # `take` is the faster, but would first copy any other window whole.
            rows = self._window.take(positions + indices)
        else:
            rows = self._window[positions + indices * self._steps_per_row]
        return np.ndarray((len(indices), *self._row.shape), self._row.base, rows)

    def take_into(self, out: Array, which: Array, indices: Array) -> None:
        """`take`, into `out`. NumPy needs a second copy, so each run of rows stays in the cache."""
        length = _IN_CACHE // self.row_bytes + 1
        for start in range(0, len(out), length):
            run = slice(start, start + length)
            out[run] = self.take(which[run], indices[run])


def can_join(parts: list[Any], most_row_bytes: int) -> bool:
    """Whether they are arrays of plain bytes, with dense rows of one type at one stride."""
    first = parts[0]
    if type(first) is not np.ndarray or first.dtype.kind not in "biufcmMSUV":
        return False
    if first.dtype.hasobject or first.strides[0] <= 0:
        return False
    if not 0 < math.prod(first.shape[1:]) * first.itemsize < most_row_bytes:
        return False
    return all(
        type(part) is np.ndarray
        and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:])
        and part.strides[0] == first.strides[0]
        and part[:1].flags.c_contiguous
        and len(part) > 0
        for part in parts
    )
