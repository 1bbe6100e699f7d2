"""The CPU time that the trainer spends on a batch from an executor, and the rate that allows."""

import concurrent.futures
import contextlib
import functools
import importlib.util
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import prefetch
from benchmarks import harness, remote
from benchmarks.harness import OURS, Column, Figures, Settings, Workload

_BATCH = 16
_WORKERS = 2
_RECORD_BYTES = {"small": 64, "10 MB": 10**7 // _BATCH}


class _Records:
    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return 2**20

    def __getitem__(self, i: int) -> Any:
        return np.full(self._size, i % 251, np.uint8)


def workloads(settings: Settings) -> Iterator[Workload]:
    ours = {f"{OURS}, ProcessPoolExecutor": "pool"}
    if importlib.util.find_spec("distributed"):
        ours = {f"{OURS}, Dask": "dask", **ours}
    yield Workload(
        "The trainer's CPU time for a batch from an executor",
        [column for size in _RECORD_BYTES for column in _columns(size)],
        ours=ours,
        peers={},
        references={"processes=True": "processes"},
        measure=functools.partial(remote.call_once, _cpu_times, settings),
        digest=lambda kind: None,
        rounds=3,
        compared=(),
        with_baseline=(),
    )


def _columns(size: str) -> tuple[Column, Column]:
    return Column(f"{size}, ms", False), Column(f"{size}, batches/s on one core", True, False)


@contextlib.contextmanager
def _workers(kind: str) -> Iterator[dict[str, Any]]:
    """Dask's scheduler runs in this process, so its time is counted too."""
    if kind == "processes":
        yield {"processes": True}
    elif kind == "pool":
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(_WORKERS, spawn) as pool:
            yield {"executor": pool}
    else:
        distributed = importlib.import_module("distributed")
        cluster = distributed.LocalCluster(
            n_workers=_WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        )
        with cluster, distributed.Client(cluster) as client:
            yield {"executor": client.get_executor()}


def _cpu_times(settings: Settings, kind: str) -> Figures:
    figures = {}
    with _workers(kind) as options:
        for name, size in _RECORD_BYTES.items():
            seconds = _cpu_time(settings, size, options)
            time_column, rate_column = _columns(name)
            figures |= {time_column.name: seconds * 1e3, rate_column.name: 1 / max(seconds, 1e-9)}
    return figures


def _cpu_time(settings: Settings, size: int, options: dict[str, Any]) -> float:
    loader = prefetch.DataLoader(_Records(size), _BATCH, num_workers=2 * _WORKERS, **options)
    batches = settings.size(300, 4)
    with harness.opened(lambda: loader) as stream:
        assert next(stream)[:, -1].tolist() == list(range(_BATCH))
        for _ in range(settings.fixed(20, 1)):  # Until every worker has the dataset.
            next(stream)
        began = time.process_time()
        for _ in range(batches):
            next(stream)
        return (time.process_time() - began) / batches
