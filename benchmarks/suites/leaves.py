"""Batches of many small arrays, where the cost is for each array and not for each byte."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import prefetch
from benchmarks import devices, peers, training
from benchmarks.harness import OURS, Settings, Workload
from benchmarks.suites import generator

_WIDTH = 128


def workloads(settings: Settings) -> Iterator[Workload]:
    rng = np.random.default_rng(0)
    shape = (settings.size(64, 8), _WIDTH)
    batches = [
        devices.split({f"field_{i}": rng.integers(0, 1000, shape, np.int32) for i in range(16)})
        for _ in range(2)
    ]

    def source() -> Iterator[Any]:
        yield from itertools.cycle(batches)

    def copy_and_put() -> Iterator[Any]:
        return (devices.put(jax.tree.map(np.copy, batch)) for batch in source())

    trainer = training.light_model(_features, _WIDTH)
    yield training.workload(
        "16 small leaves",
        training.Loops(trainer, settings.seconds(0.15), also_without_step=True),
        ours={OURS: lambda: prefetch.prefetch_to_device(source)},
        peers=peers.runners(settings, generator.PEERS, "transfer", source),
        by_hand={"A bare loop of copy and put": copy_and_put},
        checked_batches=2,
        rounds=5,
    )


def _features(batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return sum(batch.values()) / 16_000, batch["field_0"][:, 0] % training.CLASSES
