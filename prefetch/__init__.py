"""Exact, cheap input for JAX: any generator, prefetched on a thread and placed on the devices."""

from prefetch._batch.collate import Collate
from prefetch._batch.host_fields import split_host_fields
from prefetch._batch.padding import pad_and_mask
from prefetch._batch.ragged import Concat, Pad
from prefetch._batch.sharding import shard, unshard
from prefetch._batch.unpadding import unpad
from prefetch._compat.jaxline_patch import patch_jaxline
from prefetch._compat.trees import (
    bcast_local_devices,
    get_first,
    pad_shard_unpad,
    replicate,
    unreplicate,
)
from prefetch._datasets.dataset import ArrayDataset
from prefetch._datasets.subsets import ConcatDataset, Subset
from prefetch._devices.collectives import gather_rows
from prefetch._devices.hosts import Hosts
from prefetch._devices.placement import to_device
from prefetch._loader.loader import DataLoader
from prefetch._pipeline import Pipeline
from prefetch._reading import read
from prefetch._report.report import Report, StageReport
from prefetch._shortcuts import (
    double_buffer,
    double_buffer_on_gpu,
    prefetch_to_device,
    py_prefetch,
)
from prefetch._stream import Stream, gather_state

__version__ = "0.4.0"

__all__ = [
    "ArrayDataset",
    "Collate",
    "Concat",
    "ConcatDataset",
    "DataLoader",
    "Hosts",
    "Pad",
    "Pipeline",
    "Report",
    "StageReport",
    "Stream",
    "Subset",
    "bcast_local_devices",
    "double_buffer",
    "double_buffer_on_gpu",
    "gather_rows",
    "gather_state",
    "get_first",
    "pad_and_mask",
    "pad_shard_unpad",
    "patch_jaxline",
    "prefetch_to_device",
    "py_prefetch",
    "read",
    "replicate",
    "shard",
    "split_host_fields",
    "to_device",
    "unpad",
    "unreplicate",
    "unshard",
]
