"""Raises where JAX's 32-bit dtypes would change the meaning of 64-bit data."""

import functools

import numpy as np

from prefetch._types import Array, DType

_EXACT_IN_FLOAT32 = 2.0**24


def is_narrowed(given: DType, dtype: DType) -> bool:
    return dtype.itemsize < given.itemsize


def is_safe(low: float, high: float, dtype: DType) -> bool:
    """Whether values in this range can become `dtype` with no closer look. NaN cannot."""
    least, most = _safe_range(dtype)
    return least <= low and high <= most


@functools.cache
def _safe_range(dtype: DType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT32


def check(name: str, array: Array, dtype: DType) -> None:
    """Raises `ValueError` if `array` cannot become `dtype`. Most data costs a min and a max."""
    if not array.size or not is_narrowed(array.dtype, dtype):
        return
    for values in (array.real, array.imag) if dtype.kind == "c" else (array,):
        low, high = _range(values)
        if is_safe(low, high, dtype):
            continue
        if dtype.kind in "iu":
            value = high if is_safe(low, low, dtype) else low
            raise ValueError(
                f"{name} is {array.dtype.name} and holds {value}, which would "
                f"wrap in JAX's {dtype}. Turn on jax_enable_x64, or keep this field on the host, "
                "with on_host=."
            )
        if loss := _loss_in_float32(values):
            raise ValueError(
                f"{name} is {array.dtype.name}, and in JAX's {dtype} {loss}. Subtract an origin "
                "first, keep this field on the host with on_host=, or turn on jax_enable_x64. To "
                f"accept the loss, cast it yourself with astype('{dtype}')."
            )


def _range(values: Array) -> tuple[float, float]:
    """Unlike min and max, it ignores NaN."""
    return np.fmin.reduce(values, None).item(), np.fmax.reduce(values, None).item()


def _loss_in_float32(array: Array) -> str:
    """Describes the loss, or returns "". NaN, infinities and zeros, which pad, do not count."""
    size = np.abs(array)
    large = array[(size > _EXACT_IN_FLOAT32) & (size < np.inf)]
    with np.errstate(over="ignore"):
        narrow = large.astype(np.float32)
    changes = narrow != large
    if not changes.any():
        return ""
    changed = large[changes.argmax()]
    if np.isinf(narrow).any():
        return f"its value {large[np.isinf(narrow)][0]} would overflow"
    if not (np.floor(array) < array).any() and np.abs(large).max() < 2.0**63:
        return f"its whole number {changed:.0f} would become {np.float32(changed):.0f}"
    kept = len(np.unique(narrow))
    if len(large) < 2 * kept or (lost := len(np.unique(large)) - kept) < kept:
        return ""
    # Enough distinct small values are usually among the first, which saves sorting them all.
    small = array[(size > 0) & (size <= _EXACT_IN_FLOAT32)]
    if any(lost < kept + len(np.unique(some)) for some in (small[: 4 * lost], small)):
        return ""
    return f"{kept + lost} of its distinct values, such as {changed}, would merge into {kept}"
