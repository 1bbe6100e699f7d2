"""The work of a loader whose dataset reads many records at once, with `__getitems__`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from prefetch._batch.batcher import Batcher
from prefetch._batch.collate import Collate
from prefetch._errors import add_note, log_warning
from prefetch._interpreter import clear_our_frames
from prefetch._loader.assembling import Loaded
from prefetch._loader.fetching import Cancellable, Fetcher
from prefetch._loader.rows import Rows, some_of
from prefetch._loader.work import EachRecord, with_python_indices
from prefetch._memory.memory import Memory
from prefetch._workers.tasks import Failure, Task, attempt


class _OneByOne(Rows):
    """A batch that has ended a worker process, and is to be read record by record."""


class _ReadyMade(NamedTuple):
    """What `__getitems__` gave, for a `collate_fn` of the dataset's own."""

    value: object


class WholeBatch(EachRecord):
    def __init__(self, fetcher: Fetcher, batcher: Batcher, max_errors: int) -> None:
        super().__init__(fetcher, batcher, max_errors)
        self._tuples_are_columns: bool | None = None

    def task(self, rows: Rows) -> Task:
        return Task(with_python_indices(rows))

    def run(self, data: Rows, part: int) -> object:
        if isinstance(data, _OneByOne):
            return super().run(data, part)
        findings = self.fetcher.guard.findings
        given = None if data.skipped or findings.refills else self._read_at_once(data)
        if isinstance(given, _ReadyMade):
            return given
        if isinstance(given, Failure):
            return self._find_bad_records(data, given)
        if given is None or findings.refills:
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
        loaded = super().join(data, result, memory)
        for _, error in loaded.errors:
            clear_our_frames(error.__traceback__)  # As in `attempt`.
        return loaded

    def describe(self, data: Rows, part: int | None) -> str:
        if part is None or isinstance(data, _OneByOne):
            return super().describe(data, part)
        return f"the records at indices {some_of(data.indices)}"

    def split(self, data: Rows) -> Task | None:
        return None if isinstance(data, _OneByOne) else Task(_OneByOne(*data), len(data.indices))

    def _read_at_once(self, rows: Rows) -> Any:
        """The examples, a `_ReadyMade` or a `Failure`."""
        self.fetcher.seed_globals("records", rows)
        self.fetcher.guard.begin_reading()
        given = attempt(self.dataset.__getitems__, list(rows.indices))
        if isinstance(given, Failure):
            return given
        count = len(rows.indices)
        has_one_each = isinstance(given, list | tuple) and len(given) == count
        could_be_columns = has_rows(given, count)
        if self._collates_it_itself() and (could_be_columns or not has_one_each):
            return _ReadyMade(given)
        if isinstance(given, tuple) and has_one_each != could_be_columns:
            self._tuples_are_columns = could_be_columns
        if not has_one_each or (could_be_columns and self._square_is_columns(given)):
            given = _examples_in(given, count)
        self.fetcher.guard.watch_all(rows.indices, given)
        return given

    def _square_is_columns(self, given: tuple[Any, ...]) -> bool:
        """Two pairs, or a pair of columns of two? Other batches, or the types, may show which."""
        are_columns = self._tuples_are_columns
        if are_columns is None:
            are_columns = are_columns_by_type(given)
        if are_columns is None:
            are_columns = all(hasattr(part, "shape") for part in given)
            self._tuples_are_columns = are_columns
            log_warning(
                "__getitems__ gave a tuple with as many parts as each has entries, and they are "
                f"taken for {'columns' if are_columns else 'examples'}. To be sure, return a list "
                "of examples or a dict of columns."
            )
        return are_columns

    def _collates_it_itself(self) -> bool:
        needs_examples = self.batcher.pad_last or isinstance(self.batcher.collate_fn, Collate)
        return not needs_examples and self.fetcher.transform is None

    def _find_bad_records(self, rows: Rows, failure: Failure) -> list[Any]:
        results = self.fetcher.read_all(rows)
        if not any(isinstance(result, Failure) for result in results):
            add_note(failure.error, f"Raised by __getitems__ at indices {some_of(rows.indices)}.")
            raise failure.error
        failure.error.__traceback__ = None  # Its frames are in a cycle with it.
        return results


def _examples_in(given: object, count: int) -> list[Any]:
    if has_rows(given, count):
        return [row_of(given, row) for row in range(count)]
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


def has_rows(columns: object, count: int) -> bool:
    """Whether `columns` is a mapping or tuple of columns of that length, however nested."""
    if isinstance(columns, Mapping):
        columns = tuple(columns.values())
    if not isinstance(columns, tuple) or not columns:
        return False
    return all(_is_column(each, count) for each in columns)


def are_columns_by_type(square: tuple[Any, ...]) -> bool | None:
    """A column has one type throughout, and examples are like each other. None if both hold."""
    if hasattr(square, "_fields"):
        return True
    types = [[_type_of(_cell(part, i)) for i in range(len(square))] for part in square]
    parts_are_even = all(part == part[:1] * len(part) for part in types)
    parts_are_alike = all(part == types[0] for part in types)
    return None if parts_are_even == parts_are_alike else parts_are_even


def row_of(columns: Any, row: int) -> Any:
    if isinstance(columns, Mapping):
        return {key: _cell(column, row) for key, column in columns.items()}
    cells = [_cell(column, row) for column in columns]
    return columns._make(cells) if hasattr(columns, "_make") else tuple(cells)


def _is_column(value: Any, count: int) -> bool:
    if isinstance(value, Mapping):
        return has_rows(value, count)
    is_array = len(getattr(value, "shape", ())) > 0
    return (is_array or isinstance(value, list | tuple)) and len(value) == count


def _cell(column: Any, row: int) -> Any:
    return row_of(column, row) if isinstance(column, Mapping) else column[row]


def _type_of(cell: object) -> tuple[object, ...]:
    return type(cell), str(getattr(cell, "dtype", "")), len(getattr(cell, "shape", ()))
