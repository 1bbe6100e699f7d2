"""torch's special cases. It is never imported: if it is not loaded, nothing is a tensor."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np

T = TypeVar("T")

_GRAPH_SETTINGS = "torch.utils.data.graph_settings"

# The dtypes whose bytes fit a NumPy array.
_PLAIN_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64"}
_PLAIN_DTYPES |= {"bfloat16", "float16", "float32", "float64", "complex64", "complex128"}


def is_tensor(value: Any) -> bool:
    """Whether `value` is an ordinary, dense tensor."""
    return _is_any_tensor(value) and not is_opaque(value)


def is_opaque(value: Any) -> bool:
    """Whether NumPy cannot hold this tensor: a sparse, nested, quantized, masked or packed one."""
    if _is_any_tensor(value):
        is_special = value.is_nested or value.is_quantized or hasattr(value, "get_mask")
        return bool(is_special or value.layout != sys.modules["torch"].strided)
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
    """The torch sampler with an RNG that `thing` is or contains, if any."""
    within = filter(is_from_torch, [thing, *parts_of(thing)])
    return next((x for x in within if hasattr(x, "generator") and not hasattr(x, "sampler")), None)


def has_unsaved_draws(loader: object) -> bool:
    """Whether it has a random sampler that torchdata's state would leave out."""
    sampler = random_sampler_in(loader)
    if sampler is None or hasattr(sampler, "state_dict"):
        return False
    return not type(sampler).__module__.startswith("torchdata.")


def data_class(name: str) -> Any:
    """A class of `torch.utils.data`, for `isinstance`. Until that is loaded, nothing is one."""
    return getattr(sys.modules.get("torch.utils.data"), name, ())


def is_default_collate(fn: object) -> bool:
    return fn is data_class("default_collate")


def lists_in_batches(source: Any) -> Literal["rows", "fields", "either"]:
    """What a list holds in the items of a source, which may be one of torch's loaders."""
    if not isinstance(source, data_class("DataLoader")) or source.collate_fn is list:
        return "rows"
    return "fields" if is_default_collate(source.collate_fn) else "either"


def has_getitems(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that was written for its `__getitem__`.

    A forwarded or inherited `__getitems__` would bypass a newer `__getitem__`. Those of torch's
    wrappers would loop over a part that has none, and so not let us copy a reused buffer in time.
    """
    if not getattr(dataset, "__getitems__", None):
        return False
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is None or "__getitems__" in getattr(dataset, "__dict__", ()):
        return True
    owner = next((kind for kind in type(dataset).__mro__ if "__getitems__" in vars(kind)), None)
    if owner is data_class("Subset") and not has_getitems(dataset.dataset):
        return False
    if owner is data_class("StackDataset"):
        parts = dataset.datasets
        if not all(map(has_getitems, parts.values() if isinstance(parts, dict) else parts)):
            return False
    only_raises = getattr(data_class("Dataset"), "__getitem__", None)
    return owner is not None and getattr(owner, "__getitem__", None) in (getitem, only_raises, None)


def expects_copies(dataset: object) -> bool:
    """Whether it is an iterable dataset that was written for a copy in each worker process."""
    return isinstance(dataset, data_class("IterableDataset"))


def is_plain_tensor(value: Any) -> bool:
    """Whether its bytes, shape and dtype are all there is to it."""
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None) or is_opaque(value):
        return False
    unusual = value.requires_grad or value.is_conj() or value.is_neg() or vars(value)
    return bool(value.is_cpu and not unusual and dtype_name(value) in _PLAIN_DTYPES)


def stack_tensors(tensors: list[Any], empty: Callable[..., T]) -> T | None:
    """Stacks plain tensors into an array from `empty`. None if their dtypes or shapes differ."""
    torch = sys.modules["torch"]
    first = tensors[0]
    if first.dtype == torch.bfloat16 or any(tensor.dtype != first.dtype for tensor in tensors):
        return None
    array = empty((len(tensors), *first.shape), np.dtype(dtype_name(first)))
    try:
        torch.stack(tensors, out=torch.from_numpy(array))
    except RuntimeError:  # One has another shape or device, or needs a gradient.
        return None
    return array


def _is_any_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, data_class("IterDataPipe"))


def shard_datapipe(dataset: object, workers: int, worker: int) -> None:
    """Tells a DataPipe's `sharding_filter` which items are this worker's."""
    if is_datapipe(dataset):
        importlib.import_module(_GRAPH_SETTINGS).apply_sharding(dataset, workers, worker)


def seed_datapipe(dataset: object, seed: int) -> None:
    """Every worker needs the same `seed`, or a shuffle before the filter would lose items."""
    if is_datapipe(dataset):
        generator = sys.modules["torch"].Generator().manual_seed(seed)
        importlib.import_module(_GRAPH_SETTINGS).apply_random_seed(dataset, generator)


def with_shuffle(datapipe: object, shuffle: bool) -> object:
    """Switches its shuffles in place. If it has none to switch on, torch warns and adds one."""
    return importlib.import_module(_GRAPH_SETTINGS).apply_shuffle_settings(datapipe, shuffle)
