"""What a loader's workers do: read the records of a batch, transform them and collate them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from prefetch._batch.batcher import Batcher
from prefetch._batch.leaves import map_leaves
from prefetch._batch.ownership import copy_writable, snapshot
from prefetch._batch.padding import add_mask
from prefetch._datasets.dataset import Gatherer
from prefetch._datasets.subsets import innermost_dataset
from prefetch._errors import add_note
from prefetch._interop import pytorch
from prefetch._interop.iterating import check_record
from prefetch._interop.set_epoch import shown_epoch
from prefetch._interpreter import clear_our_frames
from prefetch._loader.layouts import LayoutCheck
from prefetch._loader.row_writer import RowWriter
from prefetch._loader.rows import Loaded, Rows, built_in, some_of
from prefetch._memory.memory import ORDINARY, Memory
from prefetch._state import randomness
from prefetch._types import Batch
from prefetch._workers.tasks import Failure, Parts, Progress, Seeder, Work, attempt

Transform = Callable[[Any, np.random.Generator], Any]

_epoch_key = functools.lru_cache(maxsize=16)(randomness.make_key)


class EarlierSkip(Exception):
    """Stands for a record that was skipped before the state was saved."""


@dataclasses.dataclass(frozen=True)
class Unbatched:
    """The collator of a loader with `batch_size=None`, whose every batch is one example."""

    collate_fn: Callable[[Any], object] | None

    def __call__(self, examples: list[Any]) -> object:
        (example,) = examples
        return example if self.collate_fn is None else self.collate_fn(example)


_IDENTITY = Unbatched(None)


@dataclasses.dataclass(frozen=True)
class WorkerInit:
    """The fields have the names of the arguments, which an error in pickling them gives."""

    worker_init_fn: Callable[..., object] | None
    worker_init_args: Sequence[Sequence[Any]] | None
    worker_init_kwargs: Sequence[Mapping[str, Any]] | None

    def __call__(self, worker: int) -> None:
        if self.worker_init_fn is not None:
            args = self.worker_init_args[worker] if self.worker_init_args else ()
            kwargs = self.worker_init_kwargs[worker] if self.worker_init_kwargs else {}
            self.worker_init_fn(worker, *args, **kwargs)


@dataclasses.dataclass(kw_only=True, eq=False)
class LoaderWork(Work):
    """What all the ways of reading a dataset share, for one epoch.

    Attributes:
        branch: The loader's branch and nesting in its pipeline, on which its RNGs depend.
        is_stable: Whether a record stays as it is while later ones are read.
        is_held: Whether a batch may be kept while the user's code runs again.
        writes_rows: Whether the collator is the default one, for which a `RowWriter` can stand in.
        first_worker: The id that `worker_init_fn` gets for the first worker.
        layout_check: Set where there are several hosts.
        seeder: Set in a worker process.
    """

    dataset: Any
    transform: Transform | None
    batcher: Batcher
    worker_init: WorkerInit
    worker_recv_fn: Callable[[Any], object]
    max_errors: int
    seed: int
    branch: tuple[tuple[int, ...], tuple[int, ...]]
    is_stable: bool
    is_held: bool
    writes_rows: bool
    first_worker: int = 0
    layout_check: LayoutCheck | None = None
    seeder: Seeder | None = None

    @property
    def subject(self) -> object:
        return innermost_dataset(self.dataset)

    def start(self, worker: int) -> None:
        self.worker_init(self.first_worker + worker)

    def catch_up(self, dataset_epoch: object) -> None:
        if dataset_epoch != shown_epoch(self.dataset):
            self.dataset.set_epoch(dataset_epoch)

    def receive(self, message: object) -> None:
        self.worker_recv_fn(message)

    def load(self, rows: Rows, memory: Memory, progress: Progress, seconds: float = 0.0) -> Loaded:
        """`seconds` have been spent on reading `rows.examples`."""
        batch = _BatchInProgress(self, rows, memory)
        batch.seconds.append(seconds)
        batch.run(progress(len(batch)))
        return batch.join()

    def read_all(self, rows: Rows) -> list[Any]:
        """For each record, its example or a `Failure`."""
        batch = _BatchInProgress(self, rows, ORDINARY)
        batch.run(range(len(batch)))
        return batch.take_results()

    def first_readable(self, epoch: int) -> Any:
        """An example that every host can read, and that all read alike."""
        for index in range(min(len(self.dataset), self.max_errors + 1)):
            (example,) = self.read_all(Rows(epoch, [index], 0, 1))
            if not isinstance(example, Failure):
                return example
        raise example.error

    def layout_batch(self, rows: Rows) -> Batch:
        real = np.zeros(rows.size, bool) if self.batcher.pad_last else None
        record = self.first_readable(rows.epoch)
        return self.collate(rows, [copy_writable(record) for _ in range(rows.size)], ORDINARY, real)

    def collate(
        self, rows: Rows, examples: Any, memory: Memory, real: Any = None, is_ours: bool = True
    ) -> Batch:
        """If the list of examples `is_ours`, it is emptied, so that no snapshot copies them."""
        self.seed_globals("collation", rows)
        try:
            if real is None:
                box = [self.batcher.collate(list(examples) if is_ours else examples, memory)]
            else:
                box = [self.batcher.padded(list(examples), real, memory)]
        except Exception as error:
            add_note(error, f"Raised in collating the records at indices {some_of(rows.indices)}.")
            raise
        if self.batcher.fresh:
            return box[0]
        if not self.is_held or self.batcher.collate_fn == _IDENTITY:
            return _without_tensors(box[0])
        if is_ours:
            examples.clear()
            (rows.examples or []).clear()
        return _without_tensors(snapshot(box, memory))

    def masked(self, rows: Rows, batch: Batch) -> Batch:
        """For a batch that has all its rows, the real ones first."""
        if not self.batcher.pad_last:
            return batch
        return add_mask(batch, np.arange(rows.size) < rows.real, self.batcher.mask_key)

    def seed_globals(self, purpose: str, rows: Rows, row: int = 0) -> None:
        if self.seeder is None:
            return
        index = built_in(rows.indices[row])
        if type(index) is int and not (rows.repeats and rows.repeats[row]):
            # Hashing for each record would cost as much as seeding does.
            key = _epoch_key(purpose, self.seed, self.branch, rows.epoch)
            self.seeder(randomness.random_bits(key, index))
        else:
            self.seeder(randomness.make_key(purpose, self.seed, self.branch, rows.key(row)))


class EachRecord(LoaderWork):
    """Reads a batch one record at a time, so that several threads can share it."""

    def run(self, task: Rows, memory: Memory, progress: Progress) -> Loaded:
        return self.load(task.with_python_indices(), memory, progress)

    def split(self, task: Rows, memory: Memory) -> Parts | None:
        return _BatchInProgress(self, task.with_python_indices(), memory)

    def use_seeder(self, seeder: Seeder) -> None:
        self.seeder = seeder
        self.is_held = False  # A process copies each batch out at once.

    def turn_of(self, task: Rows, number: int) -> int:
        """As in torch, so that what `worker_init_fn` makes meets the same records in each run."""
        return number

    def describe(self, task: Rows, part: int | None) -> str:
        if part is None:
            return f"collating the records at indices {some_of(task.indices)}"
        return f"the record at index {task.with_python_indices().indices[part]!r}"

    def after_crash(self, task: Rows, part: int, error: Exception) -> Rows | None:
        failed = task.failed or {}
        if len(failed) >= self.max_errors or part in failed:
            return None
        return task._replace(failed={**failed, part: error})


class Gather(EachRecord):
    """Reads a planned batch of array datasets with one gather for each array."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._gather = Gatherer(self.dataset)

    def run(self, task: Rows, memory: Memory, progress: Progress) -> Loaded:
        indices = task.indices
        if self.batcher.pad_last and len(indices) < task.size:
            indices = np.pad(indices, (0, task.size - len(indices)), "edge")
        return Loaded([], [self.masked(task, self._gather(indices, memory))])

    def split(self, task: Rows, memory: Memory) -> None:
        return None

    def describe(self, task: Rows, part: int | None) -> str:
        return f"the records at indices {some_of(task.indices)}"


class _BatchInProgress:
    """Its parts are its records. Several threads may share it, each with rows of its own.

    Attributes:
        seconds: What each call of `run` has taken.
    """

    def __init__(self, work: LoaderWork, rows: Rows, memory: Memory) -> None:
        self.seconds: list[float] = []
        self._work = work
        self._rows = rows
        self._memory = memory
        is_owned = work.is_stable or rows.examples is not None
        self._may_change = work.transform is not None or not is_owned
        self._writer = RowWriter(len(self), memory) if self._suits_writer() else None
        self._unwritten: dict[int, Any] = {}  # The example or `Failure` of each other row.
        self._transform_seconds: list[float] = []
        if work.transform is not None:
            _, nesting = work.branch
            suffix = (nesting,) if nesting else ()
            keys = map(rows.key, range(len(self)))
            full_keys = [("transform", work.seed, *key, *suffix) for key in keys]
            self._seeds = randomness.seeds_of(full_keys)

    def __len__(self) -> int:
        return len(self._rows.indices)

    def run(self, parts: Iterable[int]) -> None:
        """Reads those rows. This is the hot loop."""
        work, rows, unwritten = self._work, self._rows, self._unwritten
        dataset, transform, seeder = work.dataset, work.transform, work.seeder
        indices, given, failed = rows.indices, rows.examples, rows.failed
        write = None if self._writer is None else self._writer.write
        may_change = self._may_change and (len(indices) > 1 or work.is_held)
        # A lazy image is then decoded as it is read, so that a fault in it counts as its own.
        decodes = work.max_errors and work.batcher.fresh
        began = perf_counter()
        for row in parts:
            if failed and row in failed:
                unwritten[row] = Failure(failed[row])
                continue
            if seeder is not None:
                work.seed_globals("record", rows, row)
            try:
                box = [dataset[indices[row]] if given is None else given[row]]
                if transform is not None and type(box[0]) is not Failure:
                    self._transform(transform, box, row)
                if write is not None and write(row, box[0]):
                    continue
                if decodes:
                    map_leaves(_decode, box[0])
                unwritten[row] = snapshot(box) if may_change else box[0]
            except Exception as error:
                unwritten[row] = _failure(error, indices[row])
        self.seconds.append(perf_counter() - began)

    def join(self) -> Loaded:
        began = perf_counter()
        work, rows, check = self._work, self._rows, self._work.layout_check
        loaded = (check and check.padding_batch(rows, work.layout_batch)) or self._assemble()
        for _, error in loaded.errors:
            clear_our_frames(error.__traceback__)  # As in `attempt`.
        if check is not None:
            loaded = check.agree(rows, loaded, work.layout_batch)
        transforming = sum(self._transform_seconds)
        reading = sum(self.seconds) - transforming
        return loaded._replace(seconds=(reading, transforming, perf_counter() - began))

    def take_results(self) -> list[Any]:
        """For each row, its example or a `Failure`. It gives up its own references to them."""
        unwritten, writer, rows = self._unwritten, self._writer, range(len(self))
        if writer is None:
            return list(map(unwritten.pop, rows))
        return [unwritten.pop(row) if row in unwritten else writer.example(row) for row in rows]

    def _suits_writer(self) -> bool:
        work, rows = self._work, self._rows
        if not (work.writes_rows and self._may_change) or len(self) == 1:
            return False
        return not (self._memory.is_for_stack or (work.batcher.pad_last and rows.real < rows.size))

    def _transform(self, transform: Transform, box: list[Any], row: int) -> None:
        """A transform may work in place, so it gets an example that the dataset does not hold."""
        began = perf_counter()
        box[0] = transform(snapshot(box), randomness.generator(self._seeds[row]))
        self._transform_seconds.append(perf_counter() - began)

    def _assemble(self) -> Loaded:
        work, rows = self._work, self._rows
        if self._writer is not None and not self._unwritten:
            with contextlib.suppress(Exception):  # The code below names the record at fault.
                return Loaded([], [work.masked(rows, self._writer.batch())])
        results = self.take_results()
        kinds = set(map(type, results))
        # A collator or a transform of the user's may know what to do with a None.
        is_as_read = rows.examples is None and work.transform is None
        if type(None) in kinds and is_as_read and work.batcher.fresh:
            for index, result in zip(rows.indices, results):
                if result is None:
                    check_record(work.dataset, result, index)
        try:
            return self._collate_good(results, Failure in kinds)
        except Exception:
            blamed = self._blame() if work.max_errors else None
            if blamed is None:
                raise
        return self._collate_good(blamed, True)

    def _collate_good(self, results: list[Any], has_failures: bool) -> Loaded:
        work, rows = self._work, self._rows
        good = results
        errors = []
        if has_failures:
            good = [result for result in results if type(result) is not Failure]
            # A bad padding row is for its own host to count.
            ignored = Exception if work.max_errors and not rows.real else EarlierSkip
            errors = [
                (row, result.error)
                for row, result in enumerate(results)
                if type(result) is Failure and not isinstance(result.error, ignored)
            ]
        # Only a planned batch that is padded is due whatever has failed.
        is_due = work.batcher.pad_last and rows.start is not None
        if len(errors) > work.max_errors or not (good or is_due):
            return Loaded(errors, [])
        real = None
        if work.batcher.pad_last:
            real = np.zeros(rows.size, bool)
            real[: rows.real] = [type(result) is not Failure for result in results[: rows.real]]
        good = good or [work.first_readable(rows.epoch)]
        return Loaded(errors, [work.collate(rows, good, self._memory, real)])

    def _blame(self) -> list[Any] | None:
        """The records, with a `Failure` for each that cannot be collated even alone.

        They are read anew, since a failed decode may leave an image that then passes for whole.
        """
        work, rows = self._work, self._rows
        faults = {}
        probes = work.read_all(rows)
        readable = [row for row, probe in enumerate(probes) if type(probe) is not Failure]
        for row in readable:
            outcome = attempt(work.batcher.collate, [probes[row]], ORDINARY)
            if isinstance(outcome, Failure):
                index = rows.indices[row]
                add_note(outcome.error, f"Raised in collating the record at index {index!r}.")
                faults[row] = outcome
        if not faults or len(faults) == len(readable) > 1:  # Then the collator is at fault.
            return None
        return [faults.get(row, each) for row, each in enumerate(work.read_all(rows))]


def _decode(leaf: object) -> None:
    if hasattr(type(leaf), "__array_interface__"):
        np.asarray(leaf)


def _failure(error: Exception, index: object) -> Failure:
    if isinstance(error, StopIteration):
        cause = error
        error = RuntimeError(f"The record at index {index!r} raised StopIteration.")
        error.__cause__ = cause
    else:
        add_note(error, f"Raised by the record at index {index!r}.")
    return Failure(error)


def _without_tensors(batch: Batch) -> Batch:
    """`batch` with torch's tensors as NumPy arrays. The same object, if it has none."""
    found: list[object] = []
    if pytorch.is_loaded():
        map_leaves(found.append, batch)
    if not any(map(pytorch.is_tensor, found)):
        return batch
    return map_leaves(lambda x: pytorch.tensor_to_numpy(x) if pytorch.is_tensor(x) else x, batch)
