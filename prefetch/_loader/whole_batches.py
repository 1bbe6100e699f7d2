"""The work of a loader whose dataset reads many records at once, with `__getitems__`."""

from collections.abc import Mapping
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from prefetch._batch.collate import Collate
from prefetch._batch.memory import Memory
from prefetch._core.batcher import Batcher
from prefetch._errors import add_note
from prefetch._loader import columns
from prefetch._loader.assembling import Loaded
from prefetch._loader.fetching import Cancellable, Fetcher
from prefetch._loader.first_calls import FirstCalls
from prefetch._loader.rows import Rows, some_of
from prefetch._loader.work import EachRecord, with_python_indices
from prefetch._runtime.workers.tasks import Failure, Task, attempt


class _OneByOne(Rows):
    """A batch that has ended a worker process, and is to be read record by record."""


class _ReadyMade(NamedTuple):
    """What `__getitems__` gave, for a `collate_fn` of the dataset's own."""

    value: object


class WholeBatch(EachRecord):
    def __init__(self, fetcher: Fetcher, batcher: Batcher, max_errors: int) -> None:
        super().__init__(fetcher, batcher, max_errors)
        self._first_calls = FirstCalls(fetcher.guard)
        self._tuples_are_columns: bool | None = None

    def task(self, rows: Rows) -> Task:
        return Task(with_python_indices(rows))

    def run(self, data: Rows, part: int) -> object:
        if isinstance(data, _OneByOne):
            return super().run(data, part)
        guard = self.fetcher.guard
        with self._first_calls.turn():
            if self._first_calls.cancelled:
                return Failure(CancelledError())
            given = None if data.skipped or guard.refills else self._read_at_once(data)
        if isinstance(given, _ReadyMade):
            return given
        if isinstance(given, Failure):
            return self._find_bad_records(data, given)
        if given is None or guard.refills:
            return self.fetcher.read_all(data)
        return self.fetcher.read_all(data._replace(examples=given))

    def run_all(self, data: Rows, scope: Cancellable) -> list[Any]:
        return [attempt(self.run, data, 0)]

    def join(self, data: Rows, results: list[Any], memory: Memory) -> Loaded:
        if isinstance(data, _OneByOne):
            return super().join(data, results, memory)
        (result,) = results
        if isinstance(result, Failure):
            raise result.error
        if isinstance(result, _ReadyMade):
            return Loaded([], [self.assembler.collate(data, result.value, memory)])
        return super().join(data, result, memory)

    def describe(self, data: Rows, part: int | None) -> str:
        if part is None or isinstance(data, _OneByOne):
            return super().describe(data, part)
        return f"the records at indices {some_of(data.indices)}"

    def split(self, data: Rows) -> Task | None:
        return None if isinstance(data, _OneByOne) else Task(_OneByOne(*data), len(data.indices))

    def cancel(self) -> None:
        self._first_calls.cancelled = True

    def _read_at_once(self, rows: Rows) -> Any:
        """The examples, a `_ReadyMade` or a `Failure`."""
        self.fetcher.seed_globals("records", rows)
        given = attempt(self.dataset.__getitems__, list(rows.indices))
        if isinstance(given, Failure):
            return given
        if not self._are_examples(given, rows):
            if self._collates_it_itself():
                self._first_calls.stop_watching()
                return _ReadyMade(given)
            given = _examples_in(given, len(rows.indices))
        self._first_calls.watch(rows.indices, given)
        return given

    def _are_examples(self, given: object, rows: Rows) -> bool:
        count = len(rows.indices)
        if not isinstance(given, list | tuple) or len(given) != count:
            return False
        if not columns.has_rows(given, count):
            return True
        if self._tuples_are_columns is None:  # Two pairs, or a pair of columns of two?
            longer = self.dataset.__getitems__([*rows.indices, rows.indices[0]])
            self._tuples_are_columns = len(longer) == count
        return not self._tuples_are_columns

    def _collates_it_itself(self) -> bool:
        needs_examples = self.batcher.pad_last or isinstance(self.batcher.collate_fn, Collate)
        return not needs_examples and self.fetcher.transform is None

    def _find_bad_records(self, rows: Rows, failure: Failure) -> list[Any]:
        results = self.fetcher.read_all(rows)
        if not any(isinstance(result, Failure) for result in results):
            add_note(failure.error, f"Raised by __getitems__ at indices {some_of(rows.indices)}.")
            raise failure.error
        return results


def _examples_in(given: object, count: int) -> list[Any]:
    if columns.has_rows(given, count):
        return [columns.row_of(given, row) for row in range(count)]
    if isinstance(given, list | tuple):
        raise ValueError(
            f"__getitems__ gave {len(given)} examples for {count} indices. Return one for each."
        )
    fault = f"a {type(given).__name__}"
    if isinstance(given, Mapping):
        fault = f"columns that do not all have {count} rows"
    raise TypeError(
        f"__getitems__ gave {fault}. Return a list of examples, or a dict or tuple of columns. Or "
        "pass a collate_fn that takes this, with no transform and no pad_last."
    )
