"""The dtype that JAX will give an array, and the check that no integer changes on the way."""

import numpy as np

from prefetch._interop import lazy_jax
from prefetch._types import AnyArray, DType


def jax_dtype(dtype: DType) -> DType:
    narrowed: DType = lazy_jax.module().dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    return np.dtype(narrowed)


def may_wrap(given: DType, dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize < given.itemsize


def check_range(name: str, array: AnyArray, given: DType, dtype: DType) -> None:
    """Fails if `array`, which is not empty, holds an integer that `dtype` cannot."""
    limits = np.iinfo(dtype)
    for value in (int(array.min()), int(array.max())):
        if not limits.min <= value <= limits.max:
            raise ValueError(
                f"{name} is {given.name} and holds {value}, which would wrap in JAX's {dtype}. "
                "Turn on jax_enable_x64, or keep this field on the host."
            )
