"""Converts other libraries' arrays to NumPy, or says why their meaning would be lost."""

import itertools
import sys
from collections.abc import Sequence, Set, ValuesView
from typing import Any

import numpy as np

from prefetch._batch import arrow, tree
from prefetch._interop import dlpack, pytorch
from prefetch._types import Array, Path

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__")


def to_numpy(value: Any, path: Path) -> Array | None:
    """None if `value` is no kind of array."""
    if type(value) is np.ndarray:
        return value
    if pytorch.is_opaque(value):
        return None
    if pytorch.is_tensor(value):
        return np.asarray(pytorch.tensor_to_numpy(value))
    if dlpack.is_on_gpu(value):
        return np.asarray(value.get())
    is_array = is_image(value) or any(hasattr(value, name) for name in _ARRAY_PROTOCOLS)
    if not is_array or hasattr(value, "data_vars"):  # An xarray Dataset's `__array__` only raises.
        return None
    if not isinstance(value, np.ndarray) and arrow.library_of(value):
        if (columns := arrow.columns_of(value)) is not None:
            return arrow.to_matrix(columns, path) if columns else None
        if hasattr(value, "is_null") or (hasattr(value, "isna") and not hasattr(value, "levels")):
            return arrow.to_rows(value, path)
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
    if hasattr(kind, "columns") and arrow.library_of(value):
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
