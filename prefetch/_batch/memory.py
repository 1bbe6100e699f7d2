"""Who holds an object, and memory that JAX can use as it is."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_ALIGNMENT = 64


def new_bytes(size: int) -> np.ndarray[Any, Any]:
    return np.empty(size, np.uint8)


def is_shared(box: list[Any]) -> bool:
    """Whether anything but `box` refers to what is in it."""
    alone = [object()]
    return sys.getrefcount(box[0]) > sys.getrefcount(alone[0])


def aligned_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], allocate: Callable[[int], Any] = new_bytes
) -> np.ndarray[Any, Any]:
    """An array that JAX on CPU can take as the device's memory, with no copy."""
    memory = allocate(math.prod(shape) * dtype.itemsize + _ALIGNMENT)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
