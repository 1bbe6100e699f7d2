"""What workers need of torch, `multiprocessing` and `warnings` that has no public name."""

import importlib
import sys
import warnings
from typing import Any


def set_torch_worker_info(fields: dict[str, Any] | None) -> None:
    """Sets what `get_worker_info` returns in this process. torch has no public way to."""
    module: Any = importlib.import_module("torch.utils.data._utils.worker")
    module._worker_info = fields and module.WorkerInfo(**fields)


def prepare_torch() -> None:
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


def remove_semaphores() -> None:
    """As a process of `multiprocessing` does when it ends. Its tracker is killed with this one."""
    if util := sys.modules.get("multiprocessing.util"):
        util._run_finalizers(0)


def default_to_fork() -> None:
    """As before Python 3.14. Any other method names its semaphores, and a kill leaves them behind.

    `set_start_method` would make the user's own call of it fail.
    """
    if sys.platform == "linux":
        context = sys.modules["multiprocessing"].context
        context._default_context._default_context = context.ForkContext()


def warning_filters() -> Any:
    """On free-threaded Python, `catch_warnings` keeps its own in a context variable."""
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()
