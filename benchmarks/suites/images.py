"""Images to the devices, where tf.data does the same work with its own operations."""

import functools
import pathlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import crops, data, devices, harness, loaders, peers, pictures
from benchmarks.harness import OURS, Column, Figures, Settings, Source, Workload

_RATE = Column("Images a second", more_is_better=True)
_LENGTH = 2**14
_FILES = 64


def workloads(settings: Settings) -> Iterator[Workload]:
    rng = np.random.default_rng(0)
    length = settings.fixed(_LENGTH, 64)
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{i}.jpg" for i in range(settings.fixed(_FILES, 2))]
        for path in paths:
            pathlib.Path(path).write_bytes(pictures.jpeg(rng))
        dataset = crops.JpegCrops(paths, length)
        # The decoders round in different ways.
        yield _workload("JPEG files, cropped and resized", dataset, "jpeg_crops", 32, 3, settings)
    shifts = crops.Shifts(length)
    yield _workload("Small images, shifted and flipped", shifts, "shifts", 256, 0, settings)


def _workload(
    title: str, dataset: data.Dataset, job: str, size: int, tolerance: float, settings: Settings
) -> Workload:
    """Each turn has a new stream, so that no runner works ahead while another is timed."""
    size = settings.size(size, 8)
    workers = settings.fixed(harness.cores(), 1)

    def loader(name: str) -> Iterable[Any]:
        return loaders.named(name)(dataset, size, workers).for_ever()

    def digest(source: Source) -> None:
        with harness.opened(source) as batches:
            for image, index in devices.examples(next(batches)):
                assert np.abs(image.astype(int) - dataset[index][0]).mean() <= tolerance

    def measure(source: Source) -> Figures:
        with harness.opened(source) as batches:

            def one_from_each_worker() -> None:
                for _ in range(workers):
                    jax.block_until_ready(next(batches))

            one_from_each_worker()
            harness.seconds_per_call(one_from_each_worker, 1, settings.seconds(0.5))
            mean = harness.seconds_per_call(one_from_each_worker, 1, settings.seconds(1))
        return {_RATE.name: workers * size / mean}

    rivals = {
        name: functools.partial(loader, name) for name in peers.installed(settings, ["torch"])
    }
    return Workload(
        title,
        [_RATE],
        ours={name: functools.partial(loader, name) for name in (OURS, loaders.THREADS)},
        peers=peers.runners(settings, [peers.TF_DATA], job, dataset, size) | rivals,
        references={},
        measure=measure,
        digest=digest,
        rounds=3,
        with_baseline=(),
        notes={"Workers": str(workers)},
    )
