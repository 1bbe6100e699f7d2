"""The columns of a pandas, polars or Arrow table."""

import collections
from typing import Any

import numpy as np

from prefetch._batch import foreign
from prefetch._types import Array


def columns_of(table: Any) -> dict[Any, Array]:
    kind = type(table)
    if hasattr(kind, "itercolumns"):
        found = [(name, x, _from_arrow) for name, x in zip(table.column_names, table.columns)]
    elif hasattr(kind, "get_columns"):
        found = [(column.name, column, _from_polars) for column in table.get_columns()]
    elif foreign.is_pandas_table(table):
        found = [(name, column, _from_pandas) for name, column in table.items()]
    else:
        raise TypeError(
            f"from_table takes a pandas, polars or Arrow table, not {kind.__name__}. Call "
            "collect() on a lazy one first. For a dict of arrays, use ArrayDataset(arrays)."
        )
    for name, count in collections.Counter(name for name, _, _ in found).items():
        if count > 1:
            raise ValueError(f"The table has {count} columns named {name!r}. Rename them.")
    columns = {}
    for name, column, convert in found:
        columns[name] = convert(column)
        foreign.check_integers(column, columns[name], (name,))
    return columns


def _from_arrow(column: Any) -> Array:
    if hasattr(column.type, "index_type"):  # NumPy would get a value in place of each null.
        column = column.cast(column.type.value_type)
    array: Array = column.to_numpy(zero_copy_only=False)
    has_one_size = hasattr(column.type, "list_size") and not column.null_count
    if has_one_size and len(array) and array[0].dtype != object:
        return np.stack(list(array))
    return array


def _from_polars(column: Any) -> Array:
    if hasattr(column.dtype, "fields"):  # NumPy would get one matrix of all a struct's fields.
        return np.fromiter(column.to_list(), object, len(column))
    return np.asarray(column.to_numpy())


def _from_pandas(column: Any) -> Array:
    array = np.asarray(column)
    if array.dtype == object:  # Missing text is NaN, which would pass for a number.
        return np.where(column.isna(), np.array(None), array)
    return array
