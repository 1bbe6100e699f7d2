"""Fashion-MNIST from memory: gathers against gathers, and single reads against single reads."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import prefetch
from benchmarks import data, devices, peers, training
from benchmarks.harness import OURS, Settings, Workload
from benchmarks.suites import gather
from examples import images

_SIZE = 256


def workloads(settings: Settings) -> Iterator[Workload]:
    train, _ = images.load(settings.fashion_mnist)
    batches = settings.size(len(train["label"]) // _SIZE, 2)
    rows = np.arange(batches * _SIZE) % len(train["label"])
    arrays = data.Arrays(train["image"][rows], train["label"][rows].astype(np.int32))
    trainer = training.light_model(_features, arrays.inputs.shape[1])
    workload = functools.partial(
        training.workload,
        loops=training.Loops(trainer, settings.seconds(0.15), also_without_step=True),
        checked_batches=batches,
        rounds=5,
    )

    def by_hand(read: Callable[[np.ndarray], Any]) -> Iterator[Any]:
        return map(devices.split_and_put, map(read, data.endless_indices(len(arrays), _SIZE)))

    dataset = prefetch.ArrayDataset((arrays.inputs, arrays.labels))
    yield workload(
        "Fashion-MNIST, gathered",
        ours={OURS: lambda: gather.ours(dataset, _SIZE)},
        peers=peers.runners(settings, gather.PEERS, "gather", arrays, _SIZE, 0),
        by_hand={"A gather and a put by hand": lambda: by_hand(arrays.__getitem__)},
    )
    yield workload(
        "Fashion-MNIST, example by example",
        ours={OURS: lambda: gather.ours(arrays, _SIZE)},
        peers=peers.runners(settings, gather.PEERS, "one_by_one", arrays, _SIZE),
        by_hand={},
    )


def _features(batch: Any) -> tuple[jax.Array, jax.Array]:
    pixels, labels = batch
    return pixels / 255, labels
