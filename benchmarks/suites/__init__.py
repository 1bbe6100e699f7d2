"""Each module here has `workloads(settings)`, and is imported only when it is run."""

import importlib
from collections.abc import Iterator

from benchmarks.harness import Settings, Workload

ON_GPU = ("generator", "gather", "leaves", "resnet")
ALL = (
    *ON_GPU,
    "fashion",
    "splits",
    "hand_over",
    "python_map",
    "draws",
    "packing",
    "images",
    "processes",
    "first_batch",
    "memory",
    "large_dataset",
    "many_workers",
    "executor",
    "auto",
    "reading",
    "tokens",
    "resume",
)


def workloads(suite: str, settings: Settings) -> Iterator[Workload]:
    return importlib.import_module(f"{__name__}.{suite}").workloads(settings)
