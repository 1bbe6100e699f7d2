"""`torchdata.nodes` at its fastest: with no snapshots, and with a whole batch for a task."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torchdata import nodes

from benchmarks import data, devices
from benchmarks.harness import Source


def hand_over(source: Source, size: int) -> Iterable[Any]:
    return _run(nodes.IterableWrapper(source()), size)


def transfer(source: Source) -> Iterable[Any]:
    return _run(nodes.Mapper(nodes.IterableWrapper(source()), devices.put), 2)


def gather(arrays: data.Arrays, size: int, threads: int) -> Iterable[Any]:
    return _load(arrays.__getitem__, len(arrays), size, threads)


def one_by_one(dataset: data.Dataset, size: int) -> Iterable[Any]:
    return _load(functools.partial(data.read_one_by_one, dataset), len(dataset), size, 0)


def _load(read: Callable[[Any], Any], length: int, size: int, threads: int) -> Iterable[Any]:
    indices = nodes.IterableWrapper(data.endless_indices(length, size))
    batches = nodes.ParallelMapper(indices, read, threads, snapshot_frequency=0)
    return _run(nodes.Mapper(batches, devices.split_and_put), 2)


def _run(node: nodes.BaseNode, size: int) -> Iterable[Any]:
    return nodes.Loader(nodes.Prefetcher(node, size, snapshot_frequency=0))
