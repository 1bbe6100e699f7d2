"""spdl. A task is a whole batch, which is faster than a task for each example."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from spdl.pipeline import PipelineBuilder

from benchmarks import data, devices
from benchmarks.harness import Source


def hand_over(source: Source, size: int) -> Iterator[Any]:
    return _run(PipelineBuilder().add_source(source()), size, 1)


def transfer(source: Source) -> Iterator[Any]:
    return _run(PipelineBuilder().add_source(source()).pipe(devices.put), 2, 1)


def gather(arrays: data.Arrays, size: int, threads: int) -> Iterator[Any]:
    return _load(arrays.__getitem__, len(arrays), size, max(threads, 1))


def one_by_one(dataset: data.Dataset, size: int) -> Iterator[Any]:
    return _load(functools.partial(data.read_one_by_one, dataset), len(dataset), size, 1)


def _load(read: Callable[[Any], Any], length: int, size: int, threads: int) -> Iterator[Any]:
    builder = PipelineBuilder().add_source(data.endless_indices(length, size))
    batches = builder.pipe(read, concurrency=threads, output_order="input")
    return _run(batches.pipe(devices.split_and_put), 2, threads + 1)


def _run(builder: PipelineBuilder, size: int, threads: int) -> Iterator[Any]:
    pipeline = builder.add_sink(size).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline
