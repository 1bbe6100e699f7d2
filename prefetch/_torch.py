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


def is_loaded() -> bool:
    return "torch" in sys.modules


def is_from_torch(thing: object) -> bool:
    """Whether its class comes from torch, whose iterables may rewind and return one iterator."""
    return any(kind.__module__.startswith("torch.") for kind in type(thing).__mro__)


def is_iterable_dataset(dataset: object) -> bool:
    """torch's inherits a `__getitem__` that only raises, and Hugging Face's picks a column."""
    return any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)


def parts_of(thing: object) -> list[object]:
    """The samplers and the dataset within one of torch's loaders or batch samplers."""
    if not is_from_torch(thing):
        return []
    names = ["batch_sampler", "sampler"]
    if hasattr(thing, "batch_sampler"):
        names.append("dataset")
    parts = [part for name in names if (part := getattr(thing, name, None)) is not None]
    return parts + [inner for part in parts for inner in parts_of(part)]


def random_sampler_in(thing: object) -> object | None:
    """One of torch's that draws from a generator: `thing` itself, or a part of it."""
    while is_from_torch(thing):
        if hasattr(thing, "generator") and not hasattr(thing, "sampler"):
            return thing
        inner = getattr(thing, "batch_sampler", None)
        thing = getattr(thing, "sampler", None) if inner is None else inner
    return None


def innermost_dataset(dataset: Any) -> object:
    """The dataset that a `Subset` reads."""
    subset: Any = getattr(sys.modules.get("torch.utils.data"), "Subset", ())
    while isinstance(dataset, subset):
        dataset = dataset.dataset
    return dataset


def _is_any_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
