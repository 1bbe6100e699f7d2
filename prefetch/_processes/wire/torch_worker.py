"""What torch needs in a worker process, and how its tensors get there."""

import importlib
import sys
from typing import Any

import numpy as np

from prefetch._interop.pytorch import dtype_name


def reduce_tensor(tensor: Any, *, over_storage: bool = False) -> tuple[Any, ...]:
    """Pickles a plain tensor as a NumPy array, where torch would copy its whole storage.

    With `over_storage` the array's base is that storage, so that views of it can be told.
    """
    torch = sys.modules["torch"]
    name = dtype_name(tensor)
    array = (tensor.view(torch.int16) if name == "bfloat16" else tensor).numpy()
    if over_storage and array.size and array.nbytes != tensor.untyped_storage().nbytes():
        storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
        offset = tensor.storage_offset() * array.itemsize
        array = np.ndarray(array.shape, array.dtype, storage.numpy(), offset, array.strides)
    return rebuild_tensor, (array, name)


def set_worker_info(fields: dict[str, Any] | None) -> None:
    """Sets what `get_worker_info` returns in this process. torch has no public way to."""
    module: Any = importlib.import_module("torch.utils.data._utils.worker")
    module._worker_info = fields and module.WorkerInfo(**fields)


def prepare_worker() -> None:
    """Keeps `default_collate` out of /dev/shm, which it uses if it finds itself in a worker."""
    torch = sys.modules["torch"]
    torch.set_num_threads(1)
    worker: Any = importlib.import_module("torch.utils.data._utils.worker")
    collators = importlib.import_module("torch.utils.data._utils.collate").default_collate_fn_map
    stack_tensors = collators[torch.Tensor]

    def stack_privately(*args: Any, **kwargs: Any) -> Any:
        info = worker._worker_info
        worker._worker_info = None
        try:
            return stack_tensors(*args, **kwargs)
        finally:
            worker._worker_info = info

    collators[torch.Tensor] = stack_privately


def rebuild_tensor(array: Any, dtype: str) -> Any:
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
