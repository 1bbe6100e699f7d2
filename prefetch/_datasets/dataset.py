"""A dataset of arrays, from which a batch is one gather per array."""

import warnings
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any, Self

import numpy as np

from prefetch._batch import foreign, leaves
from prefetch._batch.tree import describe, flatten, has_only_built_ins, split
from prefetch._datasets import columns, orders, subsets, tables
from prefetch._memory import stack_memory
from prefetch._memory.memory import ORDINARY, Memory
from prefetch._types import Array, Batch, Path, Shape

_Read = Callable[[Array, Memory], Batch]


class ArrayDataset:
    """Examples that are the rows of arrays: in memory, memory-mapped, or in HDF5 or zarr.

    Examples:
        >>> dataset = prefetch.ArrayDataset({"x": np.eye(3), "name": ["a", "b", "c"]})
        >>> len(dataset), dataset[1]
        (3, {'x': array([0., 1., 0.]), 'name': 'b'})

    A `DataLoader` with no `transform` or `collate_fn` reads each batch with one gather per array.
    An example is a copy of its rows, so changing it leaves the dataset as it was. Strings and
    dates come as a list in each batch, and the rows of a SciPy sparse matrix come dense. A table
    is one matrix: to keep its columns apart, use `from_table`.

    Args:
        tree: Arrays, or lists of strings or images, with one row per example. They are not
            copied. A list of such columns becomes a tuple, unless the other columns show that
            it has one array for each example.
    """

    def __init__(self, tree: Batch) -> None:
        found: list[tuple[Path, Any]] = []
        settled = _settle_lists(tree, _rows_outside_lists(tree))
        self._build = flatten(settled, _is_column, found)
        self._may_hold_pieces = has_only_built_ins(settled, _is_column)
        self._columns = [columns.as_column(value, path) for path, value in found]
        self._paths = [path for path, _ in found]
        self._length = _common_length(found, self._columns)

    @classmethod
    def from_table(cls, table: Any) -> Self:
        """The rows of a pandas, polars or Arrow table, as dicts of its columns.

        Each column keeps its own dtype. Strings and dates are host fields, with None for a
        missing string. Categories give their values, not their codes. Integers with nulls become
        floats with NaN, with a warning. The index of a pandas table is left out.

        A column that NumPy cannot view is copied, once. A column of lists is collated row by row,
        unless its type has a fixed size.
        """
        return cls(tables.columns_of(table))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._build(iter([columns.read_row(column, index) for column in self._columns]))

    def __repr__(self) -> str:
        return f"ArrayDataset({self._length} examples)"

    def __getstate__(self) -> dict[str, Any]:
        # A function cannot be pickled, but the empty structure that it builds can.
        return {**vars(self), "_build": self._structure()}

    def _structure(self) -> Batch:
        return self._build(iter([None] * len(self._columns)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._may_hold_pieces = False  # An older pickle lacks these two.
        self._paths = [()] * len(state["_columns"])
        vars(self).update(state)
        self._build = flatten(state["_build"], _is_column, [])


class _PerExample(list[Any]):
    """A list that is known to be one column."""


def can_gather(dataset: object) -> bool:
    """Whether a `Gatherer` gives what reading and collating each example would."""
    parts = orders.innermost(dataset)
    if not all(subsets.reads_as(part, ArrayDataset) for part in parts):
        return False
    first, *rest = [part for part in parts if len(part)] or parts
    return all(_layout(part) == _layout(first) for part in rest if part is not first)


class Gatherer:
    """Reads batches in one pass. The indices of a subset may have changed by the next."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._flat: tuple[_Read, orders.Order] | None = None
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gatherer, (self._dataset,)

    def __call__(self, indices: Array, memory: Memory) -> Batch:
        read, order = self._flat or self._flatten()
        return read(orders.rows_at(order, indices), memory)

    def _flatten(self) -> tuple[_Read, orders.Order]:
        with self._lock:  # An order may be large, so only one thread works it out.
            if self._flat is None:
                order, _ = orders.order_of(self._dataset)
                parts = [part for part in orders.innermost(self._dataset) if len(part)]
                read = partial(gather, *parts) if len(parts) == 1 else _Joined(parts)
                self._flat = read, order
            return self._flat


class _Joined:
    """Gathers from array datasets of one layout, end to end. None is empty."""

    def __init__(self, parts: list[ArrayDataset]) -> None:
        self._first = parts[0]
        fields = zip(*(part._columns for part in parts))
        self._columns = [None if x[0] is None else columns.Joined(list(x)) for x in fields]
        self._ends = np.cumsum(list(map(len, parts)))

    def __call__(self, indices: Array, memory: Memory) -> Batch:
        if not self._first._may_hold_pieces:
            memory = stack_memory.without_pieces(memory)
        which = self._ends.searchsorted(indices, "right")
        fields = zip(self._first._paths, self._columns)
        taken = [column and column.read(path, which, indices, memory) for path, column in fields]
        return self._first._build(iter(taken))


def _layout(dataset: ArrayDataset) -> object:
    return dataset._paths, list(map(columns.row_type, dataset._columns)), dataset._structure()


def gather(dataset: ArrayDataset, indices: Array, memory: Memory = ORDINARY) -> Batch:
    """The batch of those examples, each copied once."""
    if not dataset._may_hold_pieces:
        memory = stack_memory.without_pieces(memory)
    fields = zip(dataset._paths, dataset._columns)
    taken = [columns.read_rows(column, path, indices, memory) for path, column in fields]
    return dataset._build(iter(taken))


def _is_column(value: object) -> bool:
    return isinstance(value, _PerExample) or leaves.is_column(value) or foreign.is_sparse(value)


def _rows(value: Any) -> int | None:
    """The length of what may be a column, found without reading it."""
    if isinstance(value, list):
        return len(value) if leaves.is_column(value) else None
    shape: Shape = getattr(value, "shape", ())
    return shape[0] if len(shape) else None


def _rows_outside_lists(tree: Batch) -> int | None:
    found: list[tuple[Path, Any]] = []
    flatten(tree, lambda value: isinstance(value, list) or _is_column(value), found)
    return next((_rows(value) for _, value in found if _rows(value) is not None), None)


def _settle_lists(value: Any, rows: int | None, path: Path = ()) -> Batch:
    """Makes each list either one column or a tuple of columns."""
    node = None if _is_column(value) else split(value)
    if node is None:
        return value
    if type(value) is list and _has_one_for_each_example(value, rows, path):
        return _PerExample(value)
    children = [_settle_lists(x, rows, (*path, key)) for key, x in zip(node.keys, node.children)]
    # One row of a list of columns could be a list of numbers, which collates as one array.
    return tuple(children) if type(value) is list else node.make(children)


def _has_one_for_each_example(items: list[Any], rows: int | None, path: Path) -> bool:
    lengths = {_rows(item) for item in items if item is not None}
    could_be_columns = len(lengths - {None}) <= 1 and (rows is None or lengths <= {rows, None})
    if lengths == {None} and len(items) == rows:
        return all(_rows_outside_lists(item) != rows for item in items)
    if not could_be_columns:
        return len(items) == rows or (rows is None and bool(path))
    if rows is None:
        (length,) = lengths - {None} or {None}
        is_in_doubt = length is not None and (bool(path) or len(items) > length)
    else:
        is_in_doubt = len(items) == rows and None not in lengths
    if is_in_doubt:
        warnings.warn(
            f"{describe(path, 'dataset')} is a list of {len(items)} arrays, and each is taken as "
            "a column with one row per example. If each is one example, pass np.stack(arrays). "
            "If they are columns, pass a tuple.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


def _common_length(found: list[tuple[Path, Any]], as_columns: list[Any]) -> int:
    named = [(path, column) for (path, _), column in zip(found, as_columns) if column is not None]
    if not named:
        raise ValueError("The dataset holds no array. Pass arrays with one row per example.")
    first, first_column = named[0]
    length = len(first_column)
    for (path, value), column in zip(found, as_columns):
        name = describe(path, "dataset")
        if value is None or (column is not None and len(column) == length):
            continue
        if column is None or isinstance(column, list):
            problem = f"is a {type(value).__name__} that does not have {length} rows"
        else:
            problem = f"has {len(column)} rows, but {describe(first, 'dataset')} has {length}"
        raise ValueError(f"{name} {problem}. Give every field one row per example.")
    return length
