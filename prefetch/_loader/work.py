"""What a loader's workers do. Each task is the `Rows` of one batch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from prefetch._batch.batcher import Batcher
from prefetch._batch.padding import add_mask
from prefetch._datasets.dataset import Gatherer
from prefetch._datasets.subsets import innermost_dataset
from prefetch._interop.set_epoch import shown_epoch
from prefetch._interpreter import clear_our_frames
from prefetch._loader.assembling import Assembler, Loaded
from prefetch._loader.fetching import Fetch, Fetcher
from prefetch._loader.layouts import LayoutCheck
from prefetch._loader.row_writer import RowWriter
from prefetch._loader.rows import Rows, some_of
from prefetch._memory.memory import Memory
from prefetch._memory.stack_memory import is_for_stack
from prefetch._types import Batch
from prefetch._workers.tasks import Parts, Progress, Seeder, Work


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The user's functions that a worker calls outside any record, under their arguments' names."""

    worker_init_fn: Callable[..., object] | None
    worker_init_args: Sequence[Sequence[Any]] | None
    worker_init_kwargs: Sequence[Mapping[str, Any]] | None
    worker_recv_fn: Callable[[Any], object]

    def start(self, worker: int) -> None:
        if self.worker_init_fn is not None:
            args = self.worker_init_args[worker] if self.worker_init_args else ()
            kwargs = self.worker_init_kwargs[worker] if self.worker_init_kwargs else {}
            self.worker_init_fn(worker, *args, **kwargs)


class LoaderWork(Work):
    """What all the ways of reading a dataset share.

    Attributes:
        first_worker: The id that `worker_init_fn` gets for the first worker.
        layout_check: Set where there are several hosts.
    """

    first_worker = 0
    layout_check: LayoutCheck | None = None

    def __init__(self, fetcher: Fetcher, hooks: Hooks) -> None:
        self.dataset = fetcher.dataset
        self.fetcher = fetcher
        self.hooks = hooks
        self.assembler = Assembler(fetcher)

    @property
    def subject(self) -> object:
        return innermost_dataset(self.fetcher.dataset)

    def start(self, worker: int) -> None:
        self.hooks.start(self.first_worker + worker)

    def catch_up(self, dataset_epoch: object) -> None:
        if dataset_epoch != shown_epoch(self.dataset):
            self.dataset.set_epoch(dataset_epoch)

    def receive(self, message: object) -> None:
        self.hooks.worker_recv_fn(message)

    def load(self, rows: Rows, memory: Memory, progress: Progress) -> Loaded:
        batch = _BatchInProgress(self, rows, memory)
        batch.run(progress(len(batch)))
        return batch.join()


class _BatchInProgress:
    """Its parts are its records."""

    def __init__(self, work: LoaderWork, rows: Rows, memory: Memory) -> None:
        self._work = work
        self._rows = rows
        self._memory = memory
        self._fetch = Fetch(work.fetcher, rows, self._row_writer())

    def __len__(self) -> int:
        return len(self._rows.indices)

    def run(self, parts: Iterable[int]) -> None:
        self._fetch.run(parts)

    def join(self) -> Loaded:
        began = perf_counter()
        check = self._work.layout_check
        loaded = (check and check.padding_batch(self._rows)) or self._assemble()
        for _, error in loaded.errors:
            clear_our_frames(error.__traceback__)  # As in `attempt`.
        if check is not None:
            loaded = check.agree(self._rows, loaded)
        transform_seconds = sum(self._fetch.transform_seconds)
        return loaded._replace(
            read_seconds=sum(self._fetch.seconds) - transform_seconds,
            transform_seconds=transform_seconds,
            collate_seconds=perf_counter() - began,
        )

    def _row_writer(self) -> RowWriter | None:
        fetcher, rows = self._work.fetcher, self._rows
        is_owned = fetcher.is_stable or rows.examples is not None
        if not fetcher.writes_rows or len(self) == 1 or (is_owned and fetcher.transform is None):
            return None
        if is_for_stack(self._memory) or (fetcher.batcher.pad_last and rows.real < rows.size):
            return None
        return RowWriter(len(self), self._memory)

    def _assemble(self) -> Loaded:
        writer = self._fetch.writer
        if writer is not None and not self._fetch.unwritten:
            with contextlib.suppress(Exception):  # The assembler names the record at fault.
                return Loaded([], [_masked(self._work.fetcher.batcher, self._rows, writer.batch())])
        return self._work.assembler.assemble(self._rows, self._fetch.examples(), self._memory)


class EachRecord(LoaderWork):
    """Reads a batch one record at a time, so that several threads can share it."""

    def run(self, task: Rows, memory: Memory, progress: Progress) -> Loaded:
        return self.load(with_python_indices(task), memory, progress)

    def split(self, task: Rows, memory: Memory) -> Parts | None:
        return _BatchInProgress(self, with_python_indices(task), memory)

    def use_seeder(self, seeder: Seeder) -> None:
        self.fetcher.seeder = seeder
        self.fetcher.is_held = False  # A process copies each batch out at once.

    def turn_of(self, task: Rows, number: int) -> int:
        """As in torch, so that what `worker_init_fn` makes meets the same records in each run."""
        return number

    def describe(self, task: Rows, part: int | None) -> str:
        indices = with_python_indices(task).indices
        if part is None:
            return f"collating the records at indices {some_of(indices)}"
        return f"the record at index {indices[part]!r}"

    def after_crash(self, task: Rows, part: int, error: Exception) -> Rows | None:
        failed = task.failed or {}
        if len(failed) >= self.fetcher.max_errors or part in failed:
            return None
        return task._replace(failed={**failed, part: error})


class Gather(EachRecord):
    """Reads a planned batch of array datasets with one gather for each array."""

    def __init__(self, fetcher: Fetcher, hooks: Hooks) -> None:
        super().__init__(fetcher, hooks)
        self._gather = Gatherer(fetcher.dataset)

    def run(self, task: Rows, memory: Memory, progress: Progress) -> Loaded:
        indices = task.indices
        if self.fetcher.batcher.pad_last and len(indices) < task.size:
            indices = np.pad(indices, (0, task.size - len(indices)), "edge")
        return Loaded([], [_masked(self.fetcher.batcher, task, self._gather(indices, memory))])

    def split(self, task: Rows, memory: Memory) -> None:
        return None

    def describe(self, task: Rows, part: int | None) -> str:
        return f"the records at indices {some_of(task.indices)}"


def _masked(batcher: Batcher, rows: Rows, batch: Batch) -> Batch:
    """For a batch that has all its rows, the real ones first."""
    if not batcher.pad_last:
        return batch
    return add_mask(batch, np.arange(rows.size) < rows.real, batcher.mask_key)


def with_python_indices(rows: Rows) -> Rows:
    if isinstance(rows.indices, np.ndarray):  # Datasets expect Python's integers.
        return rows._replace(indices=rows.indices.tolist())
    return rows
