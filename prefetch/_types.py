"""Names for what a batch is made of."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

# A NumPy or a JAX array. JAX's type cannot be named without importing it.
AnyArray: TypeAlias = Any

# Nested containers of arrays and host fields, which no static type describes.
Batch: TypeAlias = Any

Collator: TypeAlias = Callable[[list[Any]], Batch]


# The keys that lead from a batch to one of its parts.
Path: TypeAlias = tuple[Any, ...]
