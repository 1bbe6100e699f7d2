"""Each peer's way to prefetch a generator, and to load a dataset onto the devices."""

import grain
import numpy as np
from spdl.pipeline import PipelineBuilder
from torchdata import nodes

from benchmarks import harness
from benchmarks.harness import put


class GrainSource(grain.IterDataset):
    """A generator as a grain dataset."""

    def __init__(self, factory):
        super().__init__()
        self._factory = factory

    def __iter__(self):
        return _GrainIterator(iter(self._factory()))


class _GrainIterator(grain.DatasetIterator):
    def __init__(self, items):
        super().__init__()
        self._items = items

    def __next__(self):
        return next(self._items)

    def get_state(self):
        return {}

    def set_state(self, state):
        raise NotImplementedError


def run_spdl(builder, size, threads):
    pipeline = builder.add_sink(size).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def run_torchdata(node, size):
    # No snapshots, which is its fastest setting.
    return nodes.Loader(nodes.Prefetcher(node, size, snapshot_frequency=0))


def stack(examples):
    return tuple(map(np.array, zip(*examples)))


def index_batches(n, size):
    order = np.random.default_rng(0).permutation(n)
    return [order[start : start + size].tolist() for start in range(0, n, size)]


def grain_loader(dataset, size, threads):
    def run():
        options = grain.ReadOptions(threads, prefetch_buffer_size=500 if threads else 0)
        examples = grain.MapDataset.source(dataset).shuffle(0).to_iter_dataset(options)
        return grain.experimental.device_put(examples.batch(size), harness.row_sharding())

    return run


def _read(dataset):
    return lambda indices: stack([dataset[i] for i in indices])


def torchdata_loader(dataset, size, workers, read=None):
    """A task is a whole batch, which is faster than a task for each example."""

    def run():
        node = nodes.IterableWrapper(index_batches(len(dataset), size))
        node = nodes.ParallelMapper(node, read or _read(dataset), workers, snapshot_frequency=0)
        return run_torchdata(nodes.Mapper(node, put), 2)

    return run


def spdl_loader(dataset, size, workers, read=None):
    """A task is a whole batch, which is faster than a task for each example."""

    def run():
        builder = PipelineBuilder().add_source(index_batches(len(dataset), size))
        builder = builder.pipe(read or _read(dataset), concurrency=workers).pipe(put)
        return run_spdl(builder, 2, workers + 1)

    return run
