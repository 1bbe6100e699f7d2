"""Reads and transforms the records of a batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np

from prefetch._batch.batcher import Batcher
from prefetch._batch.leaves import map_leaves
from prefetch._batch.ownership import snapshot
from prefetch._errors import add_note
from prefetch._loader.row_writer import RowWriter
from prefetch._loader.rows import Rows, built_in
from prefetch._state import draws
from prefetch._state.generators import generator, seeds_of
from prefetch._workers.tasks import Failure, Seeder

Branch = tuple[tuple[int, ...], tuple[int, ...]]  # A `Place`'s branch and nesting.
Transform = Callable[[Any, np.random.Generator], Any]

_epoch_key = functools.lru_cache(maxsize=16)(draws.make_key)


class EarlierSkip(Exception):
    """Stands for a record that was skipped before the state was saved."""


@dataclasses.dataclass
class Fetcher:
    """How one pass reads its records.

    Attributes:
        is_stable: Whether a record stays as it is while later ones are read.
        is_held: Whether a batch may be kept while the user's code runs again.
        writes_rows: Whether the collator is the default one, for which a `RowWriter` can stand in.
        branch: Where the loader is in its pipeline, which its random numbers depend on.
        seeder: Set in a worker process.
    """

    dataset: Any
    transform: Transform | None
    batcher: Batcher
    max_errors: int
    seed: int
    branch: Branch
    is_stable: bool
    is_held: bool
    writes_rows: bool
    seeder: Seeder | None = None

    def read_all(self, rows: Rows) -> list[Any]:
        """For each record, its example or a `Failure`."""
        fetch = Fetch(self, rows)
        fetch.run(range(len(rows.indices)))
        return fetch.examples()

    def seed_globals(self, purpose: str, rows: Rows, row: int = 0) -> None:
        if self.seeder is None:
            return
        index = built_in(rows.indices[row])
        if type(index) is int and not (rows.repeats and rows.repeats[row]):
            # Hashing for each record would cost as much as seeding does.
            self.seeder(draws.draw(_epoch_key(purpose, self.seed, self.branch, rows.epoch), index))
        else:
            self.seeder(draws.make_key(purpose, self.seed, self.branch, rows.key(row)))

    def transform_seeds(self, rows: Rows) -> list[Any]:
        _, nesting = self.branch
        suffix = (nesting,) if nesting else ()
        rows_keys = map(rows.key, range(len(rows.indices)))
        return seeds_of([("transform", self.seed, *key, *suffix) for key in rows_keys])


class Fetch:
    """The reading of one batch. Several threads may share it, each with rows of its own.

    Attributes:
        unwritten: The example or `Failure` of each row that `writer` has not taken.
        seconds: What each call of `run` has taken,
        transform_seconds: and each call of the transform within those.
    """

    def __init__(self, fetcher: Fetcher, rows: Rows, writer: RowWriter | None = None) -> None:
        self.writer = writer
        self.unwritten: dict[int, Any] = {}
        self.seconds: list[float] = []
        self.transform_seconds: list[float] = []
        self._fetcher = fetcher
        self._rows = rows
        self._seeds = [] if fetcher.transform is None else fetcher.transform_seeds(rows)

    def examples(self) -> list[Any]:
        """For each row, its example or a `Failure`. It gives up its own references to them."""
        unwritten, writer = self.unwritten, self.writer
        rows = range(len(self._rows.indices))
        if writer is None:
            return list(map(unwritten.pop, rows))
        return [unwritten.pop(row) if row in unwritten else writer.example(row) for row in rows]

    def run(self, row_numbers: Iterable[int]) -> None:
        """Reads those rows. This is the hot loop."""
        fetcher, rows, unwritten = self._fetcher, self._rows, self.unwritten
        dataset, transform, seeder = fetcher.dataset, fetcher.transform, fetcher.seeder
        indices, given, failed = rows.indices, rows.examples, rows.failed
        write = None if self.writer is None else self.writer.write
        may_change = transform is not None or not (fetcher.is_stable or given)
        may_change = may_change and (len(indices) > 1 or fetcher.is_held)
        # A lazy image is then decoded as it is read, so that a fault in it counts as its own.
        decodes = fetcher.max_errors and fetcher.batcher.fresh
        began = perf_counter()
        for row in row_numbers:
            if failed and row in failed:
                unwritten[row] = Failure(failed[row])
                continue
            if seeder is not None:
                fetcher.seed_globals("record", rows, row)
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

    def _transform(self, transform: Transform, box: list[Any], row: int) -> None:
        """A transform may work in place, so it gets an example that the dataset does not hold."""
        began = perf_counter()
        box[0] = transform(snapshot(box), generator(self._seeds[row]))
        self.transform_seconds.append(perf_counter() - began)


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
