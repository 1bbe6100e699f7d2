"""The work of one pass of a loader. Each task is a batch, and its data is the `Rows`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch._batch.batcher import Batcher
from prefetch._datasets.dataset import Gatherer
from prefetch._batch.limits import check_pad_last
from prefetch._batch.padding import add_mask
from prefetch._datasets.subsets import innermost_dataset
from prefetch._interop.iterating import shown_epoch
from prefetch._loader.assembling import Assembler, Loaded
from prefetch._loader.fetching import Cancellable, Fetcher
from prefetch._loader.layouts import LayoutCheck
from prefetch._loader.rows import Rows, some_of
from prefetch._memory.memory import Memory
from prefetch._workers.tasks import Seeder, Task, Work


class LoaderWork(Work):
    """What all the ways of reading a dataset share.

    Attributes:
        on_start: What each worker calls first, with its id.
        worker_recv_fn: What a worker process calls with each message.
        layout_check: Set where there are several hosts.
    """

    def __init__(self, fetcher: Fetcher, batcher: Batcher, max_errors: int) -> None:
        self.fetcher = fetcher
        self.dataset = fetcher.dataset
        self.batcher = batcher
        self.max_errors = max_errors
        self.shareable = batcher.fresh
        self.assembler = Assembler(fetcher, batcher, max_errors)
        self.on_start: Callable[[int], object] | None = None
        self.worker_recv_fn: Callable[[Any], object] | None = None
        self.layout_check: LayoutCheck | None = None

    @property
    def subject(self) -> object:
        return innermost_dataset(self.fetcher.dataset)

    def start(self, worker: int) -> None:
        if self.on_start is not None:
            self.on_start(worker)

    def catch_up(self, dataset_epoch: object) -> None:
        if dataset_epoch != shown_epoch(self.dataset):
            self.dataset.set_epoch(dataset_epoch)

    def receive(self, message: object) -> None:
        assert self.worker_recv_fn is not None
        self.worker_recv_fn(message)


class EachRecord(LoaderWork):
    """Reads a batch one record at a time, so that several workers can share it."""

    def task(self, rows: Rows) -> Task:
        return Task(with_python_indices(rows)._replace(seeds=[]), len(rows.indices))

    def run(self, data: Rows, part: int) -> object:
        return self.fetcher.read(data, part)

    def run_all(self, data: Rows, scope: Cancellable) -> list[Any]:
        """Every part, on this thread."""
        return self.fetcher.read_all(data, scope)

    def join(self, data: Rows, results: list[Any], memory: Memory) -> Loaded:
        loaded = self.assembler.assemble(data, results, memory)
        for batch in loaded.batches:
            self.fetcher.guard.note_delivered(batch)
        return loaded if self.layout_check is None else self.layout_check.agree(data, loaded)

    def use_seeder(self, seeder: Seeder) -> None:
        self.fetcher.seeder = seeder

    def describe(self, data: Rows, part: int | None) -> str:
        if part is None:
            return f"collating the records at indices {some_of(data.indices)}"
        return f"the record at index {data.indices[part]!r}"


class Gather(EachRecord):
    """Reads a planned batch of array datasets with one gather for each array."""

    def __init__(self, fetcher: Fetcher, batcher: Batcher, max_errors: int) -> None:
        super().__init__(fetcher, batcher, max_errors)
        self._gather = Gatherer(fetcher.dataset)

    def task(self, rows: Rows) -> Task:
        return Task(rows)

    def run(self, data: Rows, part: int) -> object:
        return None  # Only the join knows the memory to gather into.

    def run_all(self, data: Rows, scope: Cancellable) -> list[Any]:
        return []

    def join(self, data: Rows, results: list[Any], memory: Memory) -> Loaded:
        indices = data.indices
        if not self.batcher.pad_last:
            return Loaded([], [self._gather(indices, memory)])
        if len(indices) < data.size:
            check_pad_last(data.size)
            indices = np.pad(indices, (0, data.size - len(indices)), "edge")
        batch = self._gather(indices, memory)
        real = np.arange(data.size) < data.real
        return Loaded([], [add_mask(batch, real, self.batcher.mask_key)])


class Unbatched:
    """The collator of a loader with `batch_size=None`, whose every batch is one example."""

    def __init__(self, collate_fn: Callable[[Any], object] | None) -> None:
        self._collate_fn = collate_fn

    def __call__(self, examples: list[Any]) -> object:
        (example,) = examples
        return example if self._collate_fn is None else self._collate_fn(example)


def with_python_indices(rows: Rows) -> Rows:
    if isinstance(rows.indices, np.ndarray):  # Datasets expect Python's integers.
        return rows._replace(indices=rows.indices.tolist())
    return rows
