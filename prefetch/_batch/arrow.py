"""Columns of Arrow, pandas and polars as NumPy arrays, with one entry for each row.

A nested column is an object array. Its lists of numbers are arrays, its other lists are lists,
and its structs are dicts. A missing number is NaN, and any other missing value is None.
"""

import itertools
from typing import Any

import numpy as np

from prefetch._batch import tree
from prefetch._types import Array, Path

_EXACT_IN_FLOAT32 = 2**24


def library_of(value: object) -> str | None:
    """The table library that the class of `value` comes from."""
    names = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((name for name in names if name in ("pandas", "polars", "pyarrow")), None)


def columns_of(table: Any) -> list[tuple[Any, Any]] | None:
    """The name and values of each column, or None if it is not a table."""
    kind = type(table)
    if hasattr(kind, "itercolumns"):
        return list(zip(table.column_names, table.columns))
    if hasattr(kind, "get_columns"):
        return [(column.name, column) for column in table.get_columns()]
    return list(table.items()) if hasattr(kind, "itertuples") else None


def to_matrix(columns: list[tuple[Any, Any]], path: Path) -> Array:
    arrays = [to_rows(column, path) for _, column in columns]
    if any(array.dtype.kind not in "biufc" for array in arrays):
        arrays = [_objects(array) for array in arrays]
    matrix = np.column_stack(arrays)
    for array in arrays:
        if array.dtype.kind in "iu":
            _check_exact(array, matrix.dtype, path)
    return matrix


def to_rows(column: Any, path: Path) -> Array:
    library = library_of(column)
    if library == "pyarrow":
        return _from_arrow(column, path)
    if library == "polars" and (column.dtype.is_nested() or hasattr(column.dtype, "ext_storage")):
        return _from_arrow(column.to_arrow(), path)
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _from_arrow(getattr(column, "array", column).__arrow_array__(), path)
    kind = getattr(getattr(column.dtype, "categories", None), "dtype", column.dtype)
    name = str(kind).lower()
    if name == "boolean":
        column = _flags(column)
    array = np.asarray(column)
    if name.startswith(("int", "uint")):
        _check_exact(array, array.dtype, path)
    if library == "pandas" and array.dtype == object:
        array = np.where(column.isna(), np.array(None), array)  # Its missing text is NaN.
        kinds = set(map(type, array)) - {type(None)} if column.dtype == object else set()
        if kinds == {bool}:
            return _flags(array)
        if kinds & {dict, np.ndarray}:
            return _objects(list(map(_unboxed, array)))
    return array


def _from_arrow(column: Any, path: Path) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = column.type
    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    if pa.types.is_dictionary(kind):
        return _from_arrow(column.cast(kind.value_type), path)
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    if isinstance(kind, pa.BaseExtensionType) and not (is_tensor and column.null_count):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
        rows = _from_arrow(storage, path)
        if not is_tensor:
            return rows
        axes = np.add(kind.permutation or range(len(kind.shape)), 1)
        return rows.reshape(len(rows), *kind.shape).transpose(0, *axes)
    if not is_tensor and not pa.types.is_nested(kind):
        array: Array = column.to_numpy()
        if pa.types.is_integer(kind):
            _check_exact(array, array.dtype, path)
        return _flags(array) if pa.types.is_boolean(kind) else array
    if column.null_count:
        rows = np.full(len(column), None)
        rows[column.is_valid().to_numpy()] = _objects(_from_arrow(column.drop_null(), path))
        return rows
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        fields = [_from_arrow(x, (*path, name)) for name, x in zip(names, column.flatten())]
        return _objects([dict(zip(names, row)) for row in zip(*fields)])
    if not hasattr(kind, "value_type"):  # A map or a union.
        return _objects(column.to_pylist())
    values = _from_arrow(pc.list_flatten(column), path)
    if hasattr(kind, "list_size") and values.dtype != object:
        return values.reshape(len(column), kind.list_size, *values.shape[1:])
    offsets = itertools.accumulate(pc.list_value_length(column).to_numpy().tolist(), initial=0)
    return _objects([_as_list(values[start:end]) for start, end in itertools.pairwise(offsets)])


def _unboxed(value: Any) -> Any:
    """Converts a value that pandas got from Arrow, whose lists are object arrays."""
    if type(value) is dict:
        return {key: _unboxed(child) for key, child in value.items()}
    if type(value) is np.ndarray and value.dtype == object and value.ndim == 1:
        return _as_list(_objects(list(map(_unboxed, value))))
    return value


def _as_list(values: Array) -> Any:
    """One array if the values are numbers or arrays of one shape, and otherwise a list."""
    if values.dtype != object:
        return values
    if {type(x) for x in values} == {np.ndarray} and len({x.shape for x in values}) == 1:
        return np.stack(list(values))
    # Collation would take a list of arrays for separate fields.
    return [x.tolist() if type(x) is np.ndarray else x for x in values]


def _objects(rows: Any) -> Array:
    return np.fromiter(rows, object, len(rows))


def _flags(column: Any) -> Array:
    """Booleans, or floats if one is missing."""
    array = np.asarray(column)
    if array.dtype != object:
        return array
    flags = np.array([x if isinstance(x, bool) else np.nan for x in array])
    return flags.astype(np.float32) if flags.dtype != bool else flags


def _check_exact(integers: Array, dtype: Any, path: Path) -> None:
    if dtype.kind == "f" and (np.abs(integers.astype(float)) > _EXACT_IN_FLOAT32).any():
        raise ValueError(
            f"{tree.describe(path)} has integers that are too large to stay exact in JAX's "
            "float32, and nulls or a float column beside them turn them into floats. Fill in the "
            "nulls, and keep columns apart, as ArrayDataset.from_table does."
        )
