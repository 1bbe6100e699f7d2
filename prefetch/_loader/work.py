"""The work of one pass of a loader. Each task is a batch, and its data is the `Rows`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch._batch.collate import Collate
from prefetch._batch.dataset import can_gather, gather
from prefetch._batch.memory import Memory
from prefetch._batch.padding import add_mask
from prefetch._core.batcher import Batcher
from prefetch._errors import add_note
from prefetch._loader.assembling import Assembler, Loaded
from prefetch._loader.fetching import Cancellable, Fetcher
from prefetch._loader.layouts import LayoutCheck
from prefetch._loader.rows import Rows, some_of
from prefetch._runtime.workers.tasks import Failure, Task, attempt
from prefetch._torch import innermost_dataset


class EachRecord:
    """Reads a batch one record at a time, so that several workers can share it.

    Attributes:
        on_start: What each worker calls first, with its id.
        layout_check: Set where there are several hosts.
    """

    def __init__(self, fetcher: Fetcher, batcher: Batcher, max_errors: int, seed: int) -> None:
        self.fetcher = fetcher
        self.batcher = batcher
        self.assembler = Assembler(fetcher, batcher, max_errors)
        self.on_start: Callable[[int], object] | None = None
        self.layout_check: LayoutCheck | None = None
        self._seed = seed

    @property
    def subject(self) -> object:
        return innermost_dataset(self.fetcher.dataset)

    def task(self, rows: Rows) -> Task:
        return Task(_with_python_indices(rows), len(rows.indices))

    def start(self, worker: int) -> None:
        if self.on_start is not None:
            self.on_start(worker)

    def run(self, data: Rows, part: int) -> object:
        return self.fetcher.read(data, part)

    def run_all(self, data: Rows, scope: Cancellable) -> list[Any]:
        """Every part, on this thread."""
        return self.fetcher.read_all(data, scope)

    def join(self, data: Rows, results: list[Any], memory: Memory) -> Loaded:
        loaded = self.assembler.assemble(data, results, memory)
        return loaded if self.layout_check is None else self.layout_check.agree(data, loaded)

    def key(self, data: Rows, part: int | None) -> tuple[object, ...]:
        if part is None:
            return ("batch", self._seed, *data.key(0))
        return ("record", self._seed, *data.key(part))

    def describe(self, data: Rows, part: int) -> str:
        return f"the record at index {data.indices[part]!r}"


class WholeBatch(EachRecord):
    """Reads a batch with one call of the dataset's `__getitems__`."""

    def task(self, rows: Rows) -> Task:
        return Task(_with_python_indices(rows))

    def run(self, data: Rows, part: int) -> object:
        if data.skipped or self.fetcher.guard.refills:
            return self.fetcher.read_all(data)
        examples = attempt(self.fetcher.dataset.__getitems__, list(data.indices))
        if isinstance(examples, Failure):
            return self._find_bad_records(data, examples)
        if not isinstance(examples, list | tuple):
            return self._ready_made(examples)
        if len(examples) != len(data.indices):
            raise ValueError(
                f"__getitems__ gave {len(examples)} examples for {len(data.indices)} indices. "
                "Return one for each."
            )
        self.fetcher.guard.watch_all(data.indices, examples)
        if self.fetcher.guard.refills:
            return self.fetcher.read_all(data)
        return self.fetcher.read_all(data._replace(examples=examples))

    def run_all(self, data: Rows, scope: Cancellable) -> list[Any]:
        return [attempt(self.run, data, 0)]

    def join(self, data: Rows, results: list[Any], memory: Memory) -> Loaded:
        (result,) = results
        if isinstance(result, Failure):
            raise result.error
        if isinstance(result, list):
            return super().join(data, result, memory)
        return Loaded([], [self.assembler.collate(data, result, memory)])

    def describe(self, data: Rows, part: int) -> str:
        return f"the records at indices {some_of(data.indices)}"

    def _find_bad_records(self, rows: Rows, failure: Failure) -> list[Any]:
        results = self.fetcher.read_all(rows)
        if not any(isinstance(result, Failure) for result in results):
            add_note(failure.error, f"Raised by __getitems__ at indices {some_of(rows.indices)}.")
            raise failure.error
        return results

    def _ready_made(self, batch: object) -> object:
        """Already a batch, for a `collate_fn` of its own."""
        needs_examples = self.batcher.pad_last or isinstance(self.batcher.collate_fn, Collate)
        if self.fetcher.transform or needs_examples:
            raise TypeError(
                f"__getitems__ gave a {type(batch).__name__}. Return a list of examples, or pass "
                "a collate_fn that takes this, with no transform and no pad_last."
            )
        return batch


class Gather(EachRecord):
    """Reads a planned batch of an `ArrayDataset` with one gather for each array."""

    def task(self, rows: Rows) -> Task:
        return Task(rows)

    def run(self, data: Rows, part: int) -> object:
        return None  # Only the join knows the memory to gather into.

    def run_all(self, data: Rows, scope: Cancellable) -> list[Any]:
        return []

    def join(self, data: Rows, results: list[Any], memory: Memory) -> Loaded:
        indices = data.indices
        if not self.batcher.pad_last:
            return Loaded([], [gather(self.fetcher.dataset, indices, memory)])
        if len(indices) < data.size:
            indices = np.pad(indices, (0, data.size - len(indices)), "edge")
        batch = gather(self.fetcher.dataset, indices, memory)
        real = np.arange(data.size) < data.real
        return Loaded([], [add_mask(batch, real, self.batcher.mask_key)])


class Unbatched:
    """The collator of a loader with `batch_size=None`, whose every batch is one example."""

    def __init__(self, collate_fn: Callable[[Any], object] | None) -> None:
        self._collate_fn = collate_fn

    def __call__(self, examples: list[Any]) -> object:
        (example,) = examples
        return example if self._collate_fn is None else self._collate_fn(example)


def fastest_work(dataset: object, *, batched: bool, plain: bool) -> type[EachRecord]:
    """`plain` means planned indices, no transform and no custom collation."""
    if batched and plain and can_gather(dataset):
        return Gather
    if batched and getattr(dataset, "__getitems__", None):
        return WholeBatch
    return EachRecord


def _with_python_indices(rows: Rows) -> Rows:
    if isinstance(rows.indices, np.ndarray):  # Datasets expect Python's integers.
        return rows._replace(indices=rows.indices.tolist())
    return rows
