"""Converts other libraries' arrays and tables to NumPy, or says why their meaning would be lost."""

import itertools
import sys
from collections.abc import Sequence, Set, ValuesView
from typing import Any

import numpy as np

from prefetch._batch import tree
from prefetch._interop import dlpack, pytorch
from prefetch._types import Array, Path

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__")
_EXACT_IN_FLOAT32 = 2**24


def to_numpy(value: Any, path: Path) -> Array | None:
    """None if `value` is no kind of array."""
    if pytorch.is_opaque(value):
        return None
    if pytorch.is_tensor(value):
        return np.asarray(pytorch.tensor_to_numpy(value))
    if dlpack.is_on_gpu(value):
        return np.asarray(value.get())
    is_array = is_image(value) or any(hasattr(value, name) for name in _ARRAY_PROTOCOLS)
    if not is_array or hasattr(value, "data_vars"):  # An xarray Dataset's `__array__` only raises.
        return None
    if not isinstance(value, np.ndarray) and library_of(value):
        if (columns := columns_of(value)) is not None:
            return to_matrix(columns, path) if columns else None
        if hasattr(value, "is_null") or (hasattr(value, "isna") and not hasattr(value, "levels")):
            return to_rows(value, path)
    # dask's own conversion drops the mask.
    array: Array = np.asanyarray(value.compute() if hasattr(value, "dask") else value)
    for mask in (getattr(array, "mask", None), getattr(value, "mask", None)):
        if isinstance(mask, np.ndarray | np.bool_) and np.count_nonzero(mask):
            raise ValueError(
                f"{tree.describe(path)} is a masked array, and JAX would read its masked entries "
                "as data. Pass array.filled(np.nan), or fill it and make the mask its own field."
            )
    return array


def how_to_convert(value: Any, path: Path) -> str | None:
    """Advice for a container of numbers that did not convert to an array. None for the rest."""
    if isinstance(value, int | float | str | bytes | bytearray | memoryview | type | None):
        return None
    if is_sparse(value):
        return "Make it dense with value.toarray()"
    if pytorch.is_opaque(value):
        return "Make it a plain tensor, as value.to_dense() does for a sparse one"
    if isinstance(value, np.ndarray) and value.dtype == object:
        has_numbers = value.ndim and value.size and all(map(_is_numeric, value.flat))
        return "Its dtype is object: use value.astype(dtype), or Pad" if has_numbers else None
    if isinstance(value, np.ndarray | np.generic):
        is_record = value.dtype.names and _has_numbers(value.ravel()[:1].tolist())
        return "Pass {name: value[name] for name in value.dtype.names}" if is_record else None
    if hasattr(type(value), "as_py"):
        return "Pass value.as_py()" if _has_numbers(value.as_py()) else None
    if isinstance(value, Sequence | Set | ValuesView):
        has_numbers = _has_numbers(list(itertools.islice(value, 1)))
        return "Pass np.array(list(value))" if has_numbers else None
    array = to_numpy(value, path)
    if array is None:
        return "Convert it to a dense NumPy array" if hasattr(type(value), "shape") else None
    if array.dtype == object and array.ndim and _has_numbers(array.tolist()):
        return "Give each column or field a key of its own, and pad lists to one length"
    return None


def _has_numbers(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_numbers, value.values() if isinstance(value, dict) else value))
    return _is_numeric(value)


def _is_numeric(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return value.dtype.kind in "biufc" if is_numpy else isinstance(value, int | float | complex)


def is_sparse(value: object) -> bool:
    """Whether it is one of SciPy's sparse matrices."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def is_image(value: object) -> bool:
    """Whether `value` is like a PIL image: an array that can only be one example, not a batch."""
    kind = type(value)  # Asking the image itself would decode it.
    return hasattr(kind, "__array_interface__") and hasattr(kind, "getbands")


def is_images(value: object) -> bool:
    """Whether `value` is a list of images, or of lists of them."""
    return isinstance(value, list) and is_image(_first_in(value))


def _first_in(value: Any) -> Any:
    for _ in range(tree.MAX_DEPTH):
        if not isinstance(value, list):
            break
        value = next((element for element in value if element is not None), None)
    return value


def labels_of(value: Any, first_axis: int = 0) -> str | None:
    """Describes what gives an array's entries their meaning, from `first_axis` on."""
    if type(value) is np.ndarray:
        return None
    value = _first_in(value)
    kind = type(value)
    if is_image(value):
        return f"an image of mode {value.mode}"
    if axes := axes_of(value)[first_axis:]:
        indexes = getattr(value, "indexes", {})
        names = {axis: _names_in(indexes[axis]) for axis in axes if axis in indexes}
        return f"an array with the axes {[(x, *names[x]) if names.get(x) else x for x in axes]}"
    if hasattr(kind, "columns") and library_of(value):
        columns = value.column_names if hasattr(kind, "itercolumns") else value.columns
        return f"a table with the columns {list(columns)}"
    if hasattr(kind, "iloc") and not first_axis and _names_in(value.index):
        return f"a series with the labels {list(value.index)}"
    unit = next((getattr(value, name) for name in ("unit", "units") if hasattr(kind, name)), None)
    return f"a quantity in {unit}" if unit is not None and hasattr(kind, "shape") else None


def axes_of(value: Any) -> tuple[Any, ...]:
    """The names of an xarray's axes."""
    return value.dims if hasattr(type(value), "isel") and hasattr(type(value), "shape") else ()


def _names_in(index: Any) -> list[str]:
    """Text labels name features. Numbers and dates are positions, which differ by example."""
    return list(index) if index.inferred_type == "string" else []


def check_labels(labels: Sequence[str | None], name: str, what: str = "example") -> None:
    """Arrays of one shape cannot be joined if their entries mean different things."""
    given = [(i, each) for i, each in enumerate(labels) if each is not None]
    for i, each in given:
        if each != given[0][1]:
            raise ValueError(
                f"{name} is {given[0][1]} in {what} {given[0][0]} and {each} in {what} {i}. Make "
                "them agree, as with image.convert('RGB'), array.transpose(*axes) or "
                "table[columns]. To join them by position, pass np.asarray(value)."
            )


def check_examples(values: list[Any], name: str) -> None:
    one_of_each_type = dict(zip(map(type, values), values)).values()
    may_differ = any(hasattr(type(x), "iloc") or labels_of(x) for x in one_of_each_type)
    if may_differ or is_images(values[0]):
        check_labels(list(map(labels_of, values)), name)


def stack_images(images: list[Any], path: Path) -> Array:
    check_examples(images, tree.describe(path))
    arrays = [stack_images(x, path) if isinstance(x, list) else np.asarray(x) for x in images]
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape or array.dtype == object:
            raise ValueError(
                f"{tree.describe(path)} is a list of images, with shape {arrays[0].shape} in row "
                f"0 and {array.shape} in row {i}. Give every row an image of one size and mode, "
                "or collate the examples with Collate({key: 'pad2d'})."
            )
    return np.stack(arrays)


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
