"""grain, whose `device_put` reads on one thread and places on another."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import grain

from benchmarks import corpus, data, devices
from benchmarks.harness import Source

_NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # As advised for memory.


class _Generator(grain.IterDataset):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def __iter__(self) -> grain.DatasetIterator:
        return _GeneratorIterator(self._source)


class _GeneratorIterator(grain.DatasetIterator):
    """Its state is a count, so it resumes by reading that many items again."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source
        self._items = iter(source())
        self._count = 0

    def __next__(self) -> Any:
        item = next(self._items)
        self._count += 1
        return item

    def get_state(self) -> dict[str, Any]:
        return {"count": self._count}

    def set_state(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._items = itertools.islice(self._source(), self._count, None)


def hand_over(source: Source, size: int) -> Iterable[Any]:
    return grain.experimental.ThreadPrefetchIterDataset(
        _Generator(source), prefetch_buffer_size=size
    )


def transfer(source: Source) -> Iterable[Any]:
    return grain.experimental.device_put(_Generator(source), devices.sharding())


def gather(arrays: data.Arrays, size: int, threads: int) -> Iterable[Any]:
    indices = grain.MapDataset.source(data.index_batches(len(arrays), size)).repeat()
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    return _placed(indices.map(arrays.__getitem__).to_iter_dataset(options))


def one_by_one(dataset: data.Dataset, size: int) -> Iterable[Any]:
    examples = grain.MapDataset.source(dataset).shuffle(0).repeat()
    return _placed(examples.batch(size, batch_fn=data.stack).to_iter_dataset(_NO_THREADS))


class Processes:
    """Each pass starts new workers. To keep them, `for_ever` repeats before them."""

    def __init__(self, dataset: data.Dataset, size: int, workers: int) -> None:
        self._examples = grain.MapDataset.source(dataset).shuffle(0)
        self._size = size
        self._options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)

    def epoch(self) -> Iterable[Any]:
        return self._load(self._examples)

    def for_ever(self) -> Iterable[Any]:
        return self._load(self._examples.repeat())

    def _load(self, examples: grain.MapDataset) -> Iterable[Any]:
        batches = examples.to_iter_dataset(_NO_THREADS).batch(self._size)
        return _placed(batches.mp_prefetch(self._options))


def _placed(batches: grain.IterDataset) -> Iterable[Any]:
    return grain.experimental.device_put(batches.map(devices.split), devices.sharding())


def random_map(records: Sequence[Any], fn: Callable[..., Any]) -> Iterable[Any]:
    mapped = grain.MapDataset.source(records).random_map(fn, seed=0)
    return mapped.to_iter_dataset(_NO_THREADS)


def packed(examples: Sequence[corpus.Row], length: int, kind: str, bins: int) -> Iterable[Any]:
    packer = getattr(grain.experimental, f"{kind}PackIterDataset")
    source = grain.MapDataset.source(examples).to_iter_dataset(_NO_THREADS)
    return packer(source, length_struct={"tokens": length}, num_packing_bins=bins)


def rows(
    paths: Sequence[str], read: corpus.Reader, tokenize: corpus.Tokenize, length: int
) -> Iterable[Any]:
    """It has no JSONL source, so it is given the reader that the others use."""
    texts = _Generator(lambda: itertools.chain.from_iterable(map(read, paths)))
    batches = texts.batch(corpus.TEXTS_AT_ONCE, batch_fn=list).map(tokenize)
    ahead = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
    examples = grain.experimental.FlatMapIterDataset(ahead, _Unbatch())
    return grain.experimental.ConcatThenSplitIterDataset(examples, length_struct={"tokens": length})


class _Unbatch(grain.experimental.FlatMapTransform):
    max_fan_out = corpus.TEXTS_AT_ONCE

    def flat_map(self, batch: Sequence[Any]) -> list[corpus.Row]:
        return [{"tokens": tokens} for tokens in batch]


class Records:
    def __init__(self, paths: Sequence[str], size: int) -> None:
        shards = grain.MapDataset.source(paths).map(_shard)
        texts = grain.experimental.InterleaveIterDataset(
            shards, cycle_length=4, iter_buffer_size=64
        )
        self._iterator = iter(texts.batch(size, batch_fn=list))

    def start(self, state: Any = None) -> Iterator[list[str]]:
        if state is not None:
            self._iterator.set_state(state)
        return self._iterator

    def state(self) -> Any:
        return self._iterator.get_state()


def _shard(path: str) -> grain.IterDataset:
    return _Generator(lambda: corpus.read_shard(path))
