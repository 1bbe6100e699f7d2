"""Large batches gathered from a shuffled array, under a light model."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import prefetch
from benchmarks import data, harness, peers, training
from benchmarks.harness import OURS, Settings, Workload

PEERS = (peers.TF_DATA, "grain", "torch", "torchdata", "spdl")
_BATCHES = 4


def ours(dataset: Any, size: int, workers: int = 0) -> Iterable[Any]:
    loader = prefetch.DataLoader(dataset, size, shuffle=True, seed=0, num_workers=workers)
    return loader.repeat().shard().prefetch_to_device()


def workloads(settings: Settings) -> Iterator[Workload]:
    side = settings.fixed(224, 8)
    size = settings.size(256, 8)
    arrays = data.images(_BATCHES * size, side)
    dataset = prefetch.ArrayDataset((arrays.inputs, arrays.labels))
    threads = min(harness.cores(), 8)
    on_workers = f"prefetch, {threads} workers"
    yield training.workload(
        "154 MB gathered from a shuffled array",
        training.Loops(training.light_image_model(side), settings.seconds(0.5)),
        ours={
            OURS: functools.partial(ours, dataset, size),
            on_workers: functools.partial(ours, dataset, size, threads),
        },
        peers=peers.runners(settings, PEERS, "gather", arrays, size, threads),
        by_hand={},
        checked_batches=_BATCHES,
        rounds=3,
        with_baseline=(OURS, on_workers),
    )
