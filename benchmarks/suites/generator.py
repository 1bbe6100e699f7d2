"""Large batches from a generator, under a light model, so that the input sets the pace."""

import itertools
from collections.abc import Iterator
from typing import Any

import prefetch
from benchmarks import data, devices, peers, training
from benchmarks.harness import OURS, Settings, Source, Workload

PEERS = (peers.TF_DATA, "grain", "torch", "torchdata", "spdl", "flax")
NO_COPY = "prefetch, copy=False"


def image_batches(rows: int, side: int) -> Source:
    """Two batches in turn, for ever, in pmap's layout."""
    images = data.images(2 * rows, side)
    batches = [devices.split(images[:rows]), devices.split(images[rows:])]

    def source() -> Iterator[Any]:
        yield from itertools.cycle(batches)

    return source


def workloads(settings: Settings) -> Iterator[Workload]:
    side = settings.fixed(224, 8)
    source = image_batches(settings.size(256, 8), side)
    yield training.workload(
        "154 MB from a generator",
        training.Loops(training.light_image_model(side), settings.seconds(0.5)),
        ours={
            OURS: lambda: prefetch.prefetch_to_device(source),
            NO_COPY: lambda: prefetch.prefetch_to_device(source, copy=False),
        },
        peers=peers.runners(settings, PEERS, "transfer", source),
        by_hand={},
        checked_batches=2,
        rounds=3,
        compared=(OURS, NO_COPY),
    )
