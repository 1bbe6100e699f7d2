"""The work of a loader whose dataset reads many records at once, with `__getitems__`."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from prefetch._batch.collate import Collate
from prefetch._errors import add_note
from prefetch._loader.rows import Loaded, Rows, some_of
from prefetch._loader.work import EachRecord
from prefetch._memory.memory import Memory
from prefetch._workers.tasks import Failure, Progress, attempt


class GetItems(EachRecord):
    """From `__getitems__`, a list is examples, and a dict or a tuple is columns.

    A task whose `failed` is not None is read record by record.
    """

    def run(self, task: Rows, memory: Memory, progress: Progress) -> Loaded:
        began = perf_counter()
        rows = task.with_python_indices()
        if rows.failed is not None:
            return self.load(rows, memory, progress)
        self.seed_globals("records", rows)
        given = attempt(self.dataset.__getitems__, list(rows.indices))
        if isinstance(given, Failure):
            return _with_bad_records(self.load(rows, memory, progress), rows, given.error)
        count = len(rows.indices)
        needs_examples = self.batcher.pad_last or isinstance(self.batcher.collate_fn, Collate)
        if isinstance(given, list) and len(given) == count:
            rows = rows._replace(examples=list(given))
        elif needs_examples or self.transform is not None:
            rows = rows._replace(examples=_examples_in(given, count))
        else:
            return Loaded([], [self.collate(rows, given, memory, is_ours=False)])
        del given
        return self.load(rows, memory, progress, perf_counter() - began)

    def split(self, task: Rows, memory: Memory) -> None:
        return None

    def describe(self, task: Rows, part: int | None) -> str:
        if part is None or task.failed is not None:
            return super().describe(task, part)
        return f"the records at indices {some_of(task.indices)}"

    def after_crash(self, task: Rows, part: int, error: Exception) -> Rows | None:
        if task.failed is None and self.max_errors:
            return task._replace(failed={})
        return super().after_crash(task, part, error)


def _with_bad_records(one_by_one: Loaded, rows: Rows, error: BaseException) -> Loaded:
    """`__getitems__` has raised `error`. If no single record does, it is the one at fault."""
    if rows.real and not one_by_one.errors:
        add_note(error, f"Raised by __getitems__ at indices {some_of(rows.indices)}.")
        raise error
    error.__traceback__ = None  # Its frames are in a cycle with it.
    return one_by_one


def _examples_in(given: object, count: int) -> list[Any]:
    if (examples := _transposed(given, count)) is not None:
        return examples
    if isinstance(given, list):
        raise ValueError(
            f"__getitems__ gave {len(given)} examples for {count} indices. Return one for each."
        )
    fault = f"a {type(given).__name__}"
    if isinstance(given, Mapping | tuple):
        fault += f" of columns that do not all have {count} rows"
    raise TypeError(
        f"__getitems__ gave {fault}. Return a list of examples, or a dict or tuple of columns. Or "
        "pass a collate_fn that takes this, with no transform and no pad_last."
    )


def _transposed(given: Any, count: int) -> list[Any] | None:
    """The rows of a mapping or tuple of columns of that length, however nested. Otherwise None."""
    values = tuple(given.values()) if isinstance(given, Mapping) else given
    if not isinstance(values, tuple) or not values:
        return None
    columns: list[Any] = [_transposed(x, count) if isinstance(x, Mapping) else x for x in values]
    for column in columns:
        has_rows = isinstance(column, list | tuple) or len(getattr(column, "shape", ())) > 0
        if not has_rows or len(column) != count:
            return None
    rows = ([column[row] for column in columns] for row in range(count))
    if isinstance(given, Mapping):
        return [dict(zip(given, row)) for row in rows]
    return list(map(getattr(given, "_make", tuple), rows))
