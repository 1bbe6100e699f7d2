"""Hands JAX another library's array that is already on a GPU, with no trip through the host."""

from typing import Any

import numpy as np

from prefetch import _torch
from prefetch._batch import lazy_jax, narrowing
from prefetch._batch.types import AnyArray

_GPU_TYPES = (2, 10, 13)  # DLPack's codes for CUDA, ROCm and CUDA's managed memory.


def is_on_gpu(value: Any) -> bool:
    """Whether `value` is a torch or CuPy array in a GPU's memory."""
    if _torch.is_tensor(value):
        return bool(value.is_cuda)
    like_cupy = all(hasattr(value, name) for name in ("__dlpack_device__", "astype", "get"))
    return like_cupy and value.__dlpack_device__()[0] in _GPU_TYPES


def can_import(value: Any) -> bool:
    return is_on_gpu(value) and lazy_jax.module().default_backend() == "gpu"


def to_jax(value: Any, name: str) -> AnyArray:
    """A JAX array that shares nothing with `value`.

    The copy is made by the array's own library, so it is queued ahead of any later write.
    """
    jax = lazy_jax.module()
    is_tensor = _torch.is_tensor(value)
    given = np.dtype(_torch.dtype_name(value) if is_tensor else value.dtype)
    dtype = narrowing.jax_dtype(given)
    if narrowing.may_wrap(given, dtype) and 0 not in value.shape:
        # torch has no minimum or maximum for uint64.
        checked = _torch.tensor_to_numpy(value) if is_tensor and given.kind == "u" else value
        narrowing.check_range(name, checked, given, dtype)
    clone = _torch.dense_clone(value, dtype.name) if is_tensor else value.astype(dtype, order="C")
    return jax.numpy.from_dlpack(clone)
