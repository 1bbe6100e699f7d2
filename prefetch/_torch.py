"""torch's special cases. It is never imported: if it is not loaded, nothing is a tensor."""

import sys
from typing import Any


def is_tensor(value: Any) -> bool:
    """Whether `value` is an ordinary, dense tensor."""
    return _is_any_tensor(value) and not is_opaque(value)


def is_opaque(value: Any) -> bool:
    """Whether `value` is a sparse, nested or packed tensor, which only torch can use."""
    if _is_any_tensor(value):
        return bool(value.layout != sys.modules["torch"].strided or value.is_nested)
    return isinstance(value, getattr(sys.modules.get("torch.nn.utils.rnn"), "PackedSequence", ()))


def tensor_to_numpy(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy(force=True)
    import ml_dtypes  # JAX's own source of this type, and far lighter to import.

    return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)


def dtype_name(tensor: Any) -> str:
    """NumPy's name for the tensor's dtype."""
    return str(tensor.dtype).removeprefix("torch.")


def dense_clone(tensor: Any, dtype: str) -> Any:
    """A copy on the same device that DLPack takes: in row order, and with no gradient."""
    torch = sys.modules["torch"]
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.to(getattr(torch, dtype), copy=True, memory_format=torch.contiguous_format)


def _is_any_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
