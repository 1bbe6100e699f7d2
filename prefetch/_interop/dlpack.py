"""Hands JAX another library's array that is already on a GPU, with no trip through the host."""

import contextlib
import sys
from typing import Any

import numpy as np

from prefetch._interop import lazy_jax, narrowing, pytorch
from prefetch._types import AnyArray, DType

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
    is_importable = is_on_gpu(value) and not _is_managed(value)
    return is_importable and lazy_jax.module().default_backend() == "gpu"


def to_jax(value: Any, name: str) -> AnyArray:
    """A JAX array in JAX's own memory, or a NumPy array if the data must go through the host.

    The first copy is made by the array's own library, so it is queued ahead of any later write.
    """
    jax = lazy_jax.module()
    is_tensor = pytorch.is_tensor(value)
    given = np.dtype(pytorch.dtype_name(value) if is_tensor else value.dtype)
    dtype = lazy_jax.jax_dtype(given)
    with _on_its_gpu(value):
        if narrowing.is_narrowed(given, dtype) and not _narrows_safely(value, dtype):
            return pytorch.tensor_to_numpy(value) if is_tensor else value.get()
        clone = _dense_clone(value, dtype) if is_tensor else value.astype(dtype, order="C")
        if _is_managed(clone):  # CuPy's allocator decides this, not the original array.
            return clone.get()
        # XLA frees imported memory as soon as its array dies, even if a queued kernel has yet to
        # read it. A copy, unlike a kernel, keeps its source alive.
        with lazy_jax.without_mesh(), jax.transfer_guard("allow"):
            view = jax.numpy.from_dlpack(clone)
            return jax.device_put(view, view.sharding, may_alias=False)


def _dense_clone(tensor: Any, dtype: DType) -> Any:
    """A copy on the same device that DLPack takes: in row order, and with no gradient."""
    torch = sys.modules["torch"]
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.to(getattr(torch, dtype.name), copy=True, memory_format=torch.contiguous_format)


def _on_its_gpu(value: Any) -> Any:
    """Each thread has a current GPU of its own, and torch exports from no other."""
    if pytorch.is_tensor(value):
        return sys.modules["torch"].cuda.device_of(value)
    device = getattr(value, "device", None)
    is_like_cupys = isinstance(device, contextlib.AbstractContextManager)
    return device if is_like_cupys else contextlib.nullcontext()


def _is_managed(value: Any) -> bool:
    return not pytorch.is_tensor(value) and value.__dlpack_device__()[0] == _MANAGED


def _narrows_safely(value: Any, dtype: DType) -> bool:
    """If not, placement takes a closer look on the host."""
    if dtype.kind not in "if" or 0 in value.shape:  # torch has no min for uint64 or complex.
        return False
    return narrowing.is_safe(value.min().item(), value.max().item(), dtype)
