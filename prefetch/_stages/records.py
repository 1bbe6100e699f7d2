"""Reads and collates the records of each of a `DataLoader`'s batches."""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prefetch._batch import dataset as arrays
from prefetch._batch import leaves
from prefetch._batch.collate import Collate
from prefetch._runtime import pool
from prefetch._runtime.pool import Failure, Task
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs, Stage, name_of
from prefetch._stages import draws
from prefetch._stages.batching import Batcher
from prefetch._stages.maps import Allowance, add_note
from prefetch._stages.order import Rows, built_in


class _Loaded(NamedTuple):
    errors: list[BaseException]
    batches: list[Any]  # One, or none if there is nothing to deliver.


@dataclasses.dataclass(frozen=True)
class Records:
    """How to turn `Rows` into a batch of `size` rows."""

    dataset: Any
    size: int
    batcher: Batcher
    transform: Callable[[Any, np.random.Generator], Any] | None
    seed: int
    max_errors: int
    method: str  # From `method_for`.
    keeps_step: bool  # Whether a padded batch is due even if all its records are bad.

    def task(self, rows: Rows) -> Task:
        # Only planned indices are an array, and only they are sure to be in range.
        if self.method == "gather" and isinstance(rows.indices, np.ndarray):
            return Task(self._gather, [rows])
        if isinstance(rows.indices, np.ndarray):  # Datasets expect Python's integers.
            rows = rows._replace(indices=rows.indices.tolist())
        if self.method == "together":
            return Task(self._read_together, [rows])
        return Task(partial(self._read, rows), range(len(rows.indices)), partial(self._join, rows))

    def _gather(self, rows: Rows) -> _Loaded:
        size, indices = self.size, rows.indices
        if self.batcher.pad_last and len(indices) < size:
            indices = np.pad(indices, (0, size - len(indices)), "edge")
        batch = arrays.gather(self.dataset, indices)
        return _Loaded([], [self.batcher.mask(batch, np.arange(size) < rows.real)])

    def _read(self, rows: Rows, i: int) -> Any:
        index = rows.indices[i]
        try:
            example = self.dataset[index] if rows.examples is None else rows.examples[i]
            if self.transform is None:
                return example
            rng = draws.generator("transform", self.seed, rows.epoch, built_in(index))
            return self.transform(example, rng)
        except StopIteration as error:
            raise RuntimeError(f"The record at index {index!r} raised StopIteration.") from error
        except Exception as error:
            add_note(error, f"Raised by the record at index {index!r}.")
            raise

    def _read_each(self, rows: Rows) -> list[Any]:
        return [pool.attempt(partial(self._read, rows), i) for i in range(len(rows.indices))]

    def _read_together(self, rows: Rows) -> _Loaded:
        examples = pool.attempt(self.dataset.__getitems__, list(rows.indices))
        if not isinstance(examples, Failure):
            if not isinstance(examples, list | tuple):  # Already a batch, for its own collate_fn.
                return self._ready_made(rows, examples)
            if len(examples) != len(rows.indices):
                raise ValueError(
                    f"__getitems__ gave {len(examples)} examples for {len(rows.indices)} indices. "
                    "Return one for each."
                )
            return self._join(rows, self._read_each(rows._replace(examples=examples)))
        results = self._read_each(rows)  # To find out which records are to blame.
        if not any(isinstance(result, Failure) for result in results):
            add_note(examples.error, f"Raised by __getitems__ at indices {_some(rows.indices)}.")
            raise examples.error
        return self._join(rows, results)

    def _ready_made(self, rows: Rows, batch: Any) -> _Loaded:
        if self.transform or self.batcher.pad_last or isinstance(self.batcher.collate, Collate):
            raise TypeError(
                f"__getitems__ gave a {type(batch).__name__}. Return a list of examples, or pass "
                "a collate_fn that takes this, with no transform and no pad_last."
            )
        return _Loaded([], [self._collate(rows, batch)])

    def _join(self, rows: Rows, results: list[Any]) -> _Loaded:
        good, errors = results, []
        if Failure in set(map(type, results)):
            good = [result for result in results if type(result) is not Failure]
            errors = [result.error for result in results if type(result) is Failure]
        if not rows.real and self.max_errors:  # A bad filler is for its own host to count.
            errors = [error for error in errors if not isinstance(error, Exception)]
        if len(errors) > self.max_errors:
            return _Loaded(errors, [])
        if not self.batcher.pad_last:
            return _Loaded(errors, [self._collate(rows, good)] if good else [])
        if not good and not self.keeps_step:
            return _Loaded(errors, [])
        real = np.zeros(self.size, bool)
        real[: rows.real] = [type(result) is not Failure for result in results[: rows.real]]
        filler = good[-1] if good else self._spare(rows.epoch)
        examples = [results[i] if is_real else filler for i, is_real in enumerate(real)]
        return _Loaded(errors, [self.batcher.mask(self._collate(rows, examples), real)])

    def _spare(self, epoch: int) -> Any:
        """Any readable example, to give a batch with none of its own the right shapes."""
        for index in range(min(len(self.dataset), self.max_errors + 1)):
            (example,) = self._read_each(Rows(epoch, [index], 0))
            if not isinstance(example, Failure):
                return example
        raise example.error

    def _collate(self, rows: Rows, examples: Any) -> Any:
        try:
            batch = self.batcher.collate(examples)
        except Exception as error:
            add_note(error, f"Raised in collating the records at indices {_some(rows.indices)}.")
            raise
        return batch if self.batcher.fresh or "torch" not in sys.modules else without_tensors(batch)


def method_for(dataset: Any, plain: bool) -> str:
    """The fastest way to read a batch. `plain` means no transform and no custom collation."""
    if plain and arrays.can_gather(dataset):
        return "gather"
    return "together" if getattr(dataset, "__getitems__", None) else "each"


def load(
    upstream: Stage,
    records: Records,
    workers: int,
    ahead: int,
    start: Callable[[int], Any] | None,
) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        tasks = ((records.task(rows), after) for rows, after in scope.open(cursor))
        if workers:
            return deliver(scope, pool.run_on_workers(scope, tasks, start))
        return deliver(scope, ((pool.run_here(scope, task), after) for task, after in tasks))

    def deliver(scope: Scope, outcomes: Pairs) -> Pairs:
        allowance = Allowance(scope, records.max_errors)
        for outcome, after in outcomes:
            if isinstance(outcome, Failure):
                raise outcome.error
            for error in outcome.errors:
                allowance.spend(error)
            for batch in outcome.batches:
                yield batch, after

    return upstream.then(
        f"load({name_of(records.dataset)})",
        run,
        order=f"load(seed={records.seed})",
        masks=records.batcher.masks,
        fresh=records.batcher.fresh,
        workers=workers,
        buffer=ahead if workers else 0,
        workers_option="num_workers",
    )


def without_tensors(batch: Any) -> Any:
    """`batch` with torch's tensors as NumPy arrays. The same object, if it has none."""
    found: list[Any] = []
    leaves.map_leaves(found.append, batch)
    if not any(map(leaves.is_tensor, found)):
        return batch
    return leaves.map_leaves(
        lambda x: leaves.tensor_to_numpy(x) if leaves.is_tensor(x) else x, batch
    )


def _some(indices: Any, most: int = 64) -> str:
    return f"{built_in(list(indices[:most]))}{' and more' if len(indices) > most else ''}"
