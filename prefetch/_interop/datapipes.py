"""What torch's loader does to a DataPipe. Any other dataset is left alone."""

import importlib
import sys
from typing import Any


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterDataPipe", ()))


def shard(dataset: object, workers: int, worker: int) -> None:
    """Tells a DataPipe's `sharding_filter` which items are this worker's."""
    if is_datapipe(dataset):
        _graph_settings().apply_sharding(dataset, workers, worker)


def seed(dataset: object, seed: int) -> None:
    """Every worker needs the same `seed`, or a shuffle before the filter would lose items."""
    if is_datapipe(dataset):
        generator = sys.modules["torch"].Generator().manual_seed(seed)
        _graph_settings().apply_random_seed(dataset, generator)


def with_shuffle(datapipe: object, shuffle: bool) -> object:
    """Switches its shuffles in place. If it has none to switch on, torch warns and adds one."""
    return _graph_settings().apply_shuffle_settings(datapipe, shuffle)


def _graph_settings() -> Any:
    return importlib.import_module("torch.utils.data.graph_settings")
