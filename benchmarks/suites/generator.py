"""Large batches from a generator, under a light model, so that the input sets the pace."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import prefetch
from benchmarks import data, devices, harness, peers, training
from benchmarks.harness import OURS, Column, Settings, Source, Workload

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
    yield training.workload(
        "154 MB through py_prefetch and double_buffer",
        training.Loops(training.light_image_model(side), settings.seconds(0.5)),
        ours={
            OURS: lambda: prefetch.double_buffer(prefetch.py_prefetch(source)),
            "prefetch, double_buffer alone": lambda: prefetch.double_buffer(source()),
        },
        peers={},
        by_hand={},
        checked_batches=2,
        rounds=3,
    )
    yield _snapshots(settings)


def _snapshots(settings: Settings) -> Workload:
    """What it costs `py_prefetch` to own an array of 4 MB.

    The source writes one value, since filling new memory would only time the allocator.
    """
    count, shape = settings.size(200, 2), (settings.fixed(2**20, 8),)
    rate = Column("Items a second", more_is_better=True)

    def numbered(array: Any, i: int) -> Any:
        array[0] = i
        return array

    def fresh() -> Iterator[Any]:
        for i in range(count):
            yield numbered(np.empty(shape, np.float32), i)

    def reused() -> Iterator[Any]:
        buffer = np.empty(shape, np.float32)
        for i in range(count):
            yield numbered(buffer, i)

    return Workload(
        "Arrays of 4 MB through py_prefetch",
        [rate],
        ours={
            OURS: lambda: prefetch.py_prefetch(fresh),
            NO_COPY: lambda: prefetch.py_prefetch(fresh, copy=False),
            "prefetch, one reused buffer": lambda: prefetch.py_prefetch(reused),
        },
        peers={},
        references={},
        measure=harness.whole_pass(rate, count),
        digest=lambda runner: [float(x[0]) for x in runner()],
    )
