"""The host memory that an array passes through on its way to the devices."""

import collections
from functools import partial
from typing import Any

import jax
import numpy as np

from prefetch._batch.leaves import Leaf
from prefetch._batch.memory import aligned_empty, is_shared, new_bytes

Array = np.ndarray[Any, Any]

_LARGE = 2**20  # Elements.


class Staging:
    """Serves one stream, whose caller is `ahead` batches behind, and spares that caller's thread
    the cost of freeing: small arrays are held until it has moved on, and large memory is reused.

    Args:
        fresh: Whether the arrays will be ones that nobody else holds, and so need no copy.
    """

    def __init__(self, ahead: int = 0, *, fresh: bool = False) -> None:
        self._ahead, self._fresh = ahead, fresh
        self._held: collections.deque[list[Any]] = collections.deque(maxlen=ahead + 1)
        self._memory: dict[Any, collections.deque[list[Array]]]
        self._memory = collections.defaultdict(partial(collections.deque, maxlen=ahead + 2))

    def next_batch(self) -> None:
        self._held.append([])

    def hold(self, placed: Any) -> Any:
        if self._ahead and placed.size < _LARGE:
            self._held[-1].append(placed)
        return placed

    def private(self, leaf: Leaf) -> Array:
        """The array in memory that nobody else holds, and in the dtype that JAX will use.

        JAX may read a buffer after the call has returned, and on CPU it keeps an aligned one as
        the device's memory. So an aligned copy is both safe and, on CPU, the only copy made.
        """
        array = np.asarray(leaf.array)
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
        if self._fresh and array.dtype == dtype:
            return array
        if dtype.kind in "iu" and dtype.itemsize < array.itemsize and array.size:
            for value in (int(array.min()), int(array.max())):
                if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                    raise ValueError(
                        f"{leaf.name} is {array.dtype.name} and holds {value}, which would wrap in "
                        f"JAX's {dtype}. Turn on jax_enable_x64, or keep this field on the host."
                    )
        private = aligned_empty(array.shape, dtype, partial(self._allocate, leaf, array.size))
        np.copyto(private, array, casting="unsafe")
        return private

    def _allocate(self, leaf: Leaf, elements: int, size: int) -> Array:
        if elements < _LARGE:
            return new_bytes(size)
        boxes = self._memory[leaf.path]
        # JAX refers to the memory for as long as it may read it.
        box = next((box for box in boxes if len(box[0]) == size and not is_shared(box)), None)
        if box is None:
            boxes.append(box := [new_bytes(size)])
        return box[0]
