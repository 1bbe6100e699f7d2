"""A dataset of arrays, from which a batch is one gather per array."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any, Self

import numpy as np

from prefetch._batch import foreign, leaves, marks
from prefetch._batch.tree import describe, flatten, has_only_built_ins
from prefetch._datasets import columns, subsets
from prefetch._memory.memory import ORDINARY, Memory, WrappedMemory
from prefetch._types import Array, Batch, Path

_Read = Callable[[Array, Memory], Batch]


class ArrayDataset(subsets.Labelled):
    """Examples that are the rows of arrays: in memory, memory-mapped or in a lazy store.

    Examples:
        >>> dataset = prefetch.ArrayDataset({"x": np.eye(3), "name": ["a", "b", "c"]})
        >>> len(dataset), dataset[1]
        (3, {'x': array([0., 1., 0.]), 'name': 'b'})

    A `DataLoader` with no `transform` or `collate_fn` reads each batch with one gather per array.
    An example is a copy of its rows, so changing it leaves the dataset as it was. Strings and
    dates come as a list in each batch, and the rows of a SciPy sparse matrix come dense. HDF5,
    netCDF, zarr, dask and xarray are read a batch at a time. A store that cannot be indexed by an
    array, such as a nibabel proxy, is loaded whole. A table is one matrix: to keep its columns
    apart, use `from_table`.

    Args:
        tree: A dict, tuple or other pytree of columns, each with one row per example. They are
            not copied. A list is one column, of numbers, strings, images or records.

    Raises:
        ValueError: For a list of arrays, which could be examples or columns.
    """

    def __init__(self, tree: Batch) -> None:
        found, self._build = flatten(tree, _is_column)
        self._may_hold_pieces = has_only_built_ins(tree, _is_column)
        self._columns = [columns.as_column(value, path) for path, value in found.items()]
        self._marked = [i for i, x in enumerate(self._columns) if marks.of(x) != marks.UNMARKED]
        self._paths = list(found)
        self._length = _common_length(found, self._columns)
        arrays = [(path, value) for path, value in found.items() if not isinstance(value, list)]
        self._labels = {path: text for path, x in arrays if (text := foreign.labels_of(x, 1))}
        _check_aligned(arrays)

    @classmethod
    def from_table(cls, table: Any) -> Self:
        """The rows of a pandas, polars or Arrow table, as dicts of its columns.

        Each column keeps its own dtype, and categories give their values. Strings and dates are
        host fields. A struct is a dict, and a list of numbers or a tensor is an array. The index
        of a pandas table is left out. A column that NumPy cannot view is copied, once. Nested
        polars columns need pyarrow.

        A missing number is NaN, so integers and booleans with nulls become floats. Any other
        missing value is None.

        Raises:
            ValueError: For integers with nulls that are too large to be exact in float32.
        """
        found = foreign.columns_of(table)
        if found is None:
            raise TypeError(
                f"from_table takes a pandas, polars or Arrow table, not {type(table).__name__}. "
                "Call collect() on a lazy one. For a dict of arrays, use ArrayDataset(arrays)."
            )
        for name, count in Counter(name for name, _ in found).items():
            if count > 1:
                raise ValueError(f"The table has {count} columns named {name!r}. Rename them.")
        return cls({name: foreign.to_rows(column, (name,)) for name, column in found})

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._assemble([columns.read_row(column, index) for column in self._columns])

    def _assemble(self, fields: list[Any]) -> Batch:
        for i in self._marked:
            if not isinstance(fields[i], np.generic):
                marks.carry(self._columns[i], fields[i])
        return self._build(iter(fields))

    def __repr__(self) -> str:
        return f"ArrayDataset({self._length} examples)"

    def __getstate__(self) -> dict[str, Any]:
        # A function cannot be pickled, but the empty structure that it builds can.
        return {**vars(self), "_build": self._structure()}

    def _structure(self) -> Batch:
        return self._build(iter([None] * len(self._columns)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _, self._build = flatten(state["_build"], _is_column)


def can_gather(dataset: object) -> bool:
    """Whether a `Gatherer` gives what reading and collating each example would."""
    parts = subsets.innermost(dataset)
    if not all(subsets.reads_as(part, ArrayDataset) for part in parts):
        return False
    first, *rest = [part for part in parts if len(part)] or parts
    return all(_layout(part) == _layout(first) for part in rest)


class Gatherer:
    """Reads the batches of one epoch. A subset's indices may change between epochs."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._flat: tuple[_Read, subsets.Order] | None = None
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gatherer, (self._dataset,)

    def __call__(self, indices: Array, memory: Memory) -> Batch:
        read, order = self._flat or self._flatten()
        return read(order.take(indices), memory)

    def _flatten(self) -> tuple[_Read, subsets.Order]:
        with self._lock:  # An order may be large, so only one thread works it out.
            if self._flat is None:
                inner = subsets.innermost(self._dataset)
                known = {
                    id(x): subsets.Order(at) for x, at in zip(inner, subsets.end_to_end(inner))
                }
                order = subsets.order_of(self._dataset, known)
                parts = [part for part in inner if len(part)]
                read = partial(gather, *parts) if len(parts) == 1 else _read_joined(parts)
                self._flat = read, order
            return self._flat


def _read_joined(parts: list[ArrayDataset]) -> _Read:
    """Gathers from non-empty array datasets of one layout, end to end."""
    first = parts[0]
    fields = zip(*(part._columns for part in parts))
    joined = [None if x[0] is None else columns.Joined(list(x)) for x in fields]
    ends = np.cumsum(list(map(len, parts)))

    def read(indices: Array, memory: Memory) -> Batch:
        memory = memory if first._may_hold_pieces else WrappedMemory(memory)
        which = ends.searchsorted(indices, "right")
        fields = zip(first._paths, joined)
        return first._assemble([x and x.read(path, which, indices, memory) for path, x in fields])

    return read


def _layout(dataset: ArrayDataset) -> object:
    return dataset._paths, list(map(columns.row_type, dataset._columns)), dataset._structure()


def gather(dataset: ArrayDataset, indices: Array, memory: Memory = ORDINARY) -> Batch:
    """The batch of those examples, each copied once."""
    memory = memory if dataset._may_hold_pieces else WrappedMemory(memory)
    fields = zip(dataset._paths, dataset._columns)
    return dataset._assemble([columns.read_rows(x, path, indices, memory) for path, x in fields])


def _is_column(value: object) -> bool:
    return isinstance(value, list) or leaves.is_leaf(value) or foreign.is_sparse(value)


def _check_aligned(found: list[tuple[Path, Any]]) -> None:
    """Rows are paired by position, which must not contradict their labels or axis names."""
    axes = [(path, x.dims[0]) for path, x in found if foreign.axes_of(x)]
    for path, axis in axes:
        if axis != axes[0][1]:
            raise ValueError(
                f"{describe(path, 'dataset')} has the axis {axis!r} first, but "
                f"{describe(axes[0][0], 'dataset')} has {axes[0][1]!r}. Put the examples' axis "
                "first in each, with array.transpose(axis, ...)."
            )
    indexes = [(path, x.index) for path, x in found if hasattr(type(x), "iloc")]
    indexes += [(p, x.get_index(x.dims[0])) for p, x in found if hasattr(type(x), "get_index")]
    for path, index in indexes[1:]:
        first = indexes[0][1]
        if not index.equals(first) and index.isin(first).all() and first.isin(index).all():
            raise ValueError(
                f"{describe(path, 'dataset')} has the row labels of "
                f"{describe(indexes[0][0], 'dataset')} in another order. Sort both by label. To "
                "pair the rows by position, pass np.asarray(value)."
            )


def _common_length(found: dict[Path, Any], as_columns: list[Any]) -> int:
    lengths = {path: len(x) for path, x in zip(found, as_columns) if x is not None}
    if not lengths:
        raise ValueError("The dataset holds no array. Pass arrays with one row per example.")
    first, length = next(iter(lengths.items()))
    for path, value in found.items():
        if value is not None and (rows := lengths.get(path)) != length:
            problem = f"has {rows} rows" if path in lengths else f"is a {type(value).__name__}"
            raise ValueError(
                f"{describe(path, 'dataset')} {problem}, but {describe(first, 'dataset')} has "
                f"{length} rows. Give every field one row per example."
            )
    return length
