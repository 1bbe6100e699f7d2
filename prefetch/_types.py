"""Names for what a batch is made of."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

# For public signatures. Importing chex imports JAX, which worker processes must not.
if TYPE_CHECKING:
    import chex

    Device: TypeAlias = chex.Device
    Mask: TypeAlias = chex.Array
else:
    Device = Mask = Any

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

# A NumPy or a JAX array, or the library's own stand-in for one.
AnyArray: TypeAlias = Any

# Nested containers of arrays and host fields, which no static type describes.
Batch: TypeAlias = Any

Collator: TypeAlias = Callable[[list[Any]], Batch]


# The keys that lead from a batch to one of its parts.
Path: TypeAlias = tuple[Any, ...]
