"""Makes a batch from the records that were read, some of which may have failed."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prefetch._batch.leaves import map_leaves
from prefetch._batch.ownership import snapshot
from prefetch._errors import add_note
from prefetch._interop import pytorch
from prefetch._interop.iterating import check_record
from prefetch._loader.fetching import EarlierSkip, Fetcher
from prefetch._loader.rows import Rows, some_of
from prefetch._memory.memory import ORDINARY, Memory
from prefetch._types import Batch
from prefetch._workers.tasks import Failure, attempt


class Loaded(NamedTuple):
    """What became of one batch's records.

    Attributes:
        errors: Each bad record's place in the batch, and its error.
        batches: One, or none if there is nothing to deliver.
        disagreement: How the batch differs from the layout that the hosts share, if it does.
    """

    errors: list[tuple[int, BaseException]]
    batches: list[Batch]
    disagreement: str = ""
    read_seconds: float = 0.0
    transform_seconds: float = 0.0
    collate_seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Unbatched:
    """The collator of a loader with `batch_size=None`, whose every batch is one example."""

    collate_fn: Callable[[Any], object] | None

    def __call__(self, examples: list[Any]) -> object:
        (example,) = examples
        return example if self.collate_fn is None else self.collate_fn(example)


class Assembler:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._batcher = fetcher.batcher
        self._max_errors = fetcher.max_errors
        self._is_identity = fetcher.batcher.collate_fn == Unbatched(None)

    def assemble(self, rows: Rows, results: list[Any], memory: Memory) -> Loaded:
        kinds = set(map(type, results))
        # A collator or a transform of the user's may know what to do with a None.
        is_as_read = rows.examples is None and self._fetcher.transform is None
        if type(None) in kinds and is_as_read and self._batcher.fresh:
            for index, result in zip(rows.indices, results):
                if result is None:
                    check_record(self._fetcher.dataset, result, index)
        try:
            return self._from_results(rows, results, Failure in kinds, memory)
        except Exception:
            blamed = self._blame(rows) if self._max_errors else None
            if blamed is None:
                raise
        return self._from_results(rows, blamed, True, memory)

    def collate(
        self, rows: Rows, examples: Any, memory: Memory, real: Any = None, is_ours: bool = True
    ) -> Batch:
        """If the list of examples `is_ours`, it is emptied, so that no snapshot copies them."""
        self._fetcher.seed_globals("collation", rows)
        try:
            if real is None:
                box = [self._batcher.collate(list(examples) if is_ours else examples, memory)]
            else:
                box = [self._batcher.padded(list(examples), real, memory)]
        except Exception as error:
            add_note(error, f"Raised in collating the records at indices {some_of(rows.indices)}.")
            raise
        if self._batcher.fresh:
            return box[0]
        if self._is_identity or not self._fetcher.is_held:
            return _without_tensors(box[0])
        if is_ours:
            examples.clear()
            (rows.examples or []).clear()
        return _without_tensors(snapshot(box, memory))

    def first_readable(self, epoch: int) -> Any:
        """An example that every host can read, and that all read alike."""
        for index in range(min(len(self._fetcher.dataset), self._max_errors + 1)):
            example = self._fetcher.read_all(Rows(epoch, [index], 0, 1))[0]
            if not isinstance(example, Failure):
                return example
        raise example.error

    def _from_results(
        self, rows: Rows, results: list[Any], has_failures: bool, memory: Memory
    ) -> Loaded:
        good = results
        errors = []
        if has_failures:
            good = [result for result in results if type(result) is not Failure]
            errors = self._errors(rows, results)
        if len(errors) > self._max_errors:
            return Loaded(errors, [])
        if not self._batcher.pad_last:
            return Loaded(errors, [self.collate(rows, good, memory)] if good else [])
        if not good:
            if rows.start is None:  # Only a planned batch is due whatever has failed.
                return Loaded(errors, [])
            good = [self.first_readable(rows.epoch)]
        real = np.zeros(rows.size, bool)
        real[: rows.real] = [type(result) is not Failure for result in results[: rows.real]]
        return Loaded(errors, [self.collate(rows, good, memory, real)])

    def _errors(self, rows: Rows, results: list[Any]) -> list[tuple[int, BaseException]]:
        # A bad padding row is for its own host to count.
        ignored = Exception if self._max_errors and not rows.real else EarlierSkip
        return [
            (row, result.error)
            for row, result in enumerate(results)
            if type(result) is Failure and not isinstance(result.error, ignored)
        ]

    def _blame(self, rows: Rows) -> list[Any] | None:
        """The records, with a `Failure` for each that cannot be collated even alone.

        They are read anew, since a failed decode may leave an image that then passes for whole.
        """
        faults = {}
        probes = self._fetcher.read_all(rows)
        readable = [row for row, probe in enumerate(probes) if type(probe) is not Failure]
        for row in readable:
            outcome = attempt(self._batcher.collate, [probes[row]], ORDINARY)
            if isinstance(outcome, Failure):
                index = rows.indices[row]
                add_note(outcome.error, f"Raised in collating the record at index {index!r}.")
                faults[row] = outcome
        if not faults or len(faults) == len(readable) > 1:  # Then the collator is at fault.
            return None
        return [faults.get(row, each) for row, each in enumerate(self._fetcher.read_all(rows))]


def _without_tensors(batch: Batch) -> Batch:
    """`batch` with torch's tensors as NumPy arrays. The same object, if it has none."""
    found: list[object] = []
    if pytorch.is_loaded():
        map_leaves(found.append, batch)
    if not any(map(pytorch.is_tensor, found)):
        return batch
    return map_leaves(lambda x: pytorch.tensor_to_numpy(x) if pytorch.is_tensor(x) else x, batch)
