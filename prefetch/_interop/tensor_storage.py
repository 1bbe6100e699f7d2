"""Whether a torch tensor has its memory to itself. torch has no public name for this."""

import sys
from typing import Any

_TENSOR_AND_HANDLE = 2


def is_private(tensor: Any) -> bool:
    """False if another tensor, an array or another process may write to the same memory."""
    storage = tensor.untyped_storage()
    # Memory that NumPy, DLPack or a file shares cannot be resized.
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return False
    users: int = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    return users == _TENSOR_AND_HANDLE
