"""Reads the records of a batch."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from prefetch._batch import reuse
from prefetch._batch.copies import copy_writable
from prefetch._datasets.dataset import can_gather
from prefetch._batch.leaves import map_leaves
from prefetch._errors import add_note
from prefetch._loader.refills import RefillFindings, RefillGuard
from prefetch._loader.rows import Rows, built_in
from prefetch._state import draws
from prefetch._state.generators import Key, Seed, generator, seed_of, seeds_of
from prefetch._workers.tasks import Failure, Seeder

Branch = tuple[tuple[int, ...], tuple[int, ...]]  # A `Place`'s branch and nesting.
Transform = Callable[[Any, np.random.Generator], Any]

_epoch_key = lru_cache(maxsize=16)(draws.make_key)


class EarlierSkip(Exception):
    """Stands for a record that was skipped before the state was saved."""


class Cancellable(Protocol):
    cancelled: bool


class Fetcher:
    """One for each pass.

    Args:
        decodes: Whether to decode lazy images as they are read, so that a fault is their own.
        branch: Where the loader is in its pipeline, for the keys of its draws.
        findings: What earlier passes have found out about refills.
        threads: How many workers share the dataset.

    Attributes:
        seeder: Set in a worker process.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Transform | None,
        seed: int,
        decodes: bool,
        branch: Branch,
        findings: RefillFindings,
        threads: int,
    ) -> None:
        self.dataset = dataset
        self.transform = transform
        self.seeder: Seeder | None = None
        self._on_threads = threads > 0
        self._seed = seed
        self._branch = branch
        _, nesting = branch
        self._nesting = (nesting,) if nesting else ()
        self._decodes = decodes
        self._transformed = reuse.Watcher()
        self._copies = transform is not None and not can_gather(dataset)
        self._findings = findings
        if can_gather(dataset) or type(dataset) in (list, tuple, range, dict, np.ndarray):
            findings.trusted = True
        self.guard = RefillGuard(dataset, findings, threads, holds=transform is None)

    def read(self, rows: Rows, row: int) -> Any:
        """One example, or a `Failure`."""
        if row in rows.skipped:
            return Failure(EarlierSkip())
        index = rows.indices[row]
        self.seed_globals("record", rows, row)
        try:
            if rows.examples is not None:
                example = rows.examples[row]
                if type(example) is Failure:
                    return example
                example = self._take(example)
            elif self._findings.trusted:
                example = self._take(self.dataset[index])
            else:
                example = self.guard.read(index, self._take)
            return self._prepare(example, rows, row)
        except Exception as error:
            return _failure(error, index)

    def read_all(self, rows: Rows, scope: Cancellable | None = None) -> list[Any]:
        """Every example in turn. It stops short if `scope` is cancelled."""
        scope = scope or _NeverCancelled()
        has_more_to_do = self.transform or self._decodes or rows.skipped or rows.examples
        if has_more_to_do or self.seeder or not self._findings.trusted:
            rows = rows._replace(seeds=[])
            return [self.read(rows, row) for row in range(len(rows.indices)) if not scope.cancelled]
        dataset = self.dataset
        results = []
        for index in rows.indices:  # `read`, less the calls, which cost as much as a small record.
            if scope.cancelled:
                break
            try:
                results.append(dataset[index])
            except Exception as error:
                results.append(_failure(error, index))
        return results

    def seed_globals(self, purpose: str, rows: Rows, row: int = 0) -> None:
        if self.seeder is None:
            return
        index = built_in(rows.indices[row])
        if type(index) is int and not (rows.repeats and rows.repeats[row]):
            # Hashing for each record would cost as much as seeding does.
            self.seeder(
                draws.draw(_epoch_key(purpose, self._seed, self._branch, rows.epoch), index)
            )
        else:
            self.seeder(draws.make_key(purpose, self._seed, self._branch, rows.key(row)))

    def mend(self, rows: Rows, results: list[Any]) -> list[Any]:
        """Replaces the records that were read before the dataset was seen to refill a buffer."""
        if rows.examples is not None:
            return results
        return self.guard.mend(rows.indices, results, partial(self.read, rows))

    def _take(self, example: Any) -> Any:
        """A transform may work in place, so it gets a copy."""
        return copy_writable(example) if self._copies else example

    def _watch_transform(self, example: Any) -> None:
        name = self._transformed.overwritten_by(example)
        self._transformed.remember(example)
        if name:
            warnings.warn(
                f"The loader's transform overwrote {name}, which it had returned for an earlier "
                "example, so that one may be lost. Return a new array each time.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _seed_for(self, rows: Rows, row: int) -> Seed:
        if rows.seeds is None:
            return seed_of(self._key(rows, row))
        if not rows.seeds:  # Threads that race here all write the same.
            rows.seeds[:] = seeds_of([self._key(rows, each) for each in range(len(rows.indices))])
        return rows.seeds[row]

    def _key(self, rows: Rows, row: int) -> Key:
        return ("transform", self._seed, *rows.key(row), *self._nesting)

    def _prepare(self, example: Any, rows: Rows, row: int) -> Any:
        if self.transform is not None:
            example = self.transform(example, generator(self._seed_for(rows, row)))
            if self._on_threads or len(rows.indices) > 1:
                self._watch_transform(example)
        if self._decodes:
            map_leaves(_decode, example)
        return example


class _NeverCancelled:
    cancelled = False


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
