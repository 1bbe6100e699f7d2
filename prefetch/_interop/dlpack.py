"""Hands JAX another library's array that is already on a GPU, with no trip through the host."""

import contextlib
from typing import Any

import numpy as np

from prefetch._interop import lazy_jax, pytorch
from prefetch._types import AnyArray

# DLPack's codes. JAX refuses managed memory.
_CUDA = 2
_ROCM = 10
_MANAGED = 13


def is_on_gpu(value: Any) -> bool:
    """Whether `value` is a torch or CuPy array in a GPU's memory."""
    if pytorch.is_tensor(value):
        return bool(value.is_cuda)
    like_cupy = all(hasattr(value, name) for name in ("__dlpack_device__", "astype", "get"))
    return like_cupy and value.__dlpack_device__()[0] in (_CUDA, _ROCM, _MANAGED)


def can_import(value: Any) -> bool:
    return (
        is_on_gpu(value) and not _is_managed(value) and lazy_jax.module().default_backend() == "gpu"
    )


def to_jax(value: Any, name: str) -> AnyArray:
    """An array that shares nothing with `value`, and is JAX's unless JAX refuses its memory.

    The copy is made by the array's own library, so it is queued ahead of any later write.
    """
    with _on_its_gpu(value):
        clone = _checked_clone(value, name)
        # CuPy's allocator may give managed memory, whatever the original lay in.
        return clone.get() if _is_managed(clone) else lazy_jax.module().numpy.from_dlpack(clone)


def _on_its_gpu(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Each thread has a current GPU of its own, and torch exports from no other."""
    if pytorch.is_tensor(value):
        return pytorch.on_gpu_of(value)
    device = getattr(value, "device", None)
    is_like_cupys = isinstance(device, contextlib.AbstractContextManager)
    return device if is_like_cupys else contextlib.nullcontext()  # type: ignore[return-value]


def _is_managed(value: Any) -> bool:
    return not pytorch.is_tensor(value) and value.__dlpack_device__()[0] == _MANAGED


def _checked_clone(value: Any, name: str) -> Any:
    is_tensor = pytorch.is_tensor(value)
    given = np.dtype(pytorch.dtype_name(value) if is_tensor else value.dtype)
    dtype = lazy_jax.jax_dtype(given)
    if lazy_jax.may_wrap(given, dtype) and 0 not in value.shape:
        # torch has no minimum or maximum for uint64.
        checked = pytorch.tensor_to_numpy(value) if is_tensor and given.kind == "u" else value
        lazy_jax.check_range(name, checked, given, dtype)
    return pytorch.dense_clone(value, dtype.name) if is_tensor else value.astype(dtype, order="C")
