"""Other libraries' arrays, as NumPy's."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from prefetch._batch import tree
from prefetch._interop import dlpack, pytorch
from prefetch._types import Array, Path

_EXACT_IN_FLOAT32 = 2**24


def to_numpy(value: Any, path: Path) -> Array | None:
    """None if `value` is no kind of array."""
    if pytorch.is_opaque(value):
        return None
    if pytorch.is_tensor(value):
        return np.asarray(pytorch.tensor_to_numpy(value))
    if dlpack.is_on_gpu(value):
        return np.asarray(value.get())
    if not (
        is_image(value) or hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    ):
        return None
    array = _matrix_of(value) if is_pandas_table(value) else np.asarray(value)
    if array.dtype.kind == "f":
        check_integers(value, array, path)
    return array


def is_pandas_table(value: object) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "itertuples")


def _matrix_of(table: Any) -> Array:
    """pandas makes objects of bools beside numbers, and of numbers that may be null."""
    dtypes = set(table.dtypes)
    are_numbers = all(dtype.kind in "biuf" for dtype in dtypes)
    are_plain = all(isinstance(dtype, np.dtype) and dtype.kind != "b" for dtype in dtypes)
    if are_numbers and not are_plain:
        return np.column_stack([np.asarray(column) for _, column in table.items()])
    return np.asarray(table)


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


def check_modes(values: list[Any], name: str) -> None:
    """Images of two modes may have one shape, but their channels mean different things."""
    modes = {i: x.mode for i, x in enumerate(map(_first_in, values)) if is_image(x)}
    first = min(modes, default=0)
    for i, mode in modes.items():
        if mode != modes[first]:
            raise ValueError(
                f"{name} is an image of mode {modes[first]} in example {first} and of mode {mode} "
                f"in example {i}. Give them one mode, as with image.convert('RGB')."
            )


def stack_images(images: list[Any], path: Path) -> Array:
    check_modes(images, tree.describe(path))
    arrays = [stack_images(x, path) if isinstance(x, list) else np.asarray(x) for x in images]
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape or array.dtype == object:
            raise ValueError(
                f"{tree.describe(path)} is a list of images, with shape {arrays[0].shape} in row "
                f"0 and {array.shape} in row {i}. Give every row an image of one size and mode, "
                "or collate the examples with Collate({key: 'pad2d'})."
            )
    return np.stack(arrays)


def check_integers(value: Any, array: Array, path: Path) -> None:
    """A table library turns integers into floats if one is null, or is beside a float column."""
    types = _column_types(value)
    integers = [i for i, kind in enumerate(types) if _is_of_integers(kind)]
    if not integers:
        return
    columns = array[:, integers] if len(types) > 1 and array.ndim == 2 else array
    were_integers = np.concatenate([np.zeros(0), *_floats_in(columns)])
    remedy = "Fill in its nulls."
    if len(types) > 1:
        remedy += " Give each column a field of its own, as ArrayDataset.from_table does."
    if (np.abs(were_integers) > _EXACT_IN_FLOAT32).any():
        raise ValueError(
            f"{tree.describe(path)} has integers that reach NumPy as floats, and some are too "
            f"large to stay exact in JAX's float32. {remedy}"
        )
    if np.isnan(were_integers).any():
        message = f"{tree.describe(path)} has integers with nulls, so it becomes floats with NaN."
        warnings.warn(f"{message} {remedy}", RuntimeWarning, stacklevel=2)


def _is_of_integers(kind: Any) -> bool:
    """Also through lists, dictionaries and categories."""
    if hasattr(kind, "pyarrow_dtype"):
        return _is_of_integers(kind.pyarrow_dtype)
    if hasattr(kind, "value_type"):
        return _is_of_integers(kind.value_type)
    if hasattr(kind, "inner"):
        return _is_of_integers(kind.inner)
    if hasattr(getattr(kind, "categories", None), "dtype"):
        return _is_of_integers(kind.categories.dtype)
    return str(kind).lower().startswith(("int", "uint"))


def _floats_in(array: Array) -> Iterator[Array]:
    """A column of lists is an array of arrays."""
    if array.dtype.kind == "f":
        yield array.ravel()
    elif array.dtype == object:
        for element in array.flat:
            if isinstance(element, np.ndarray):
                yield from _floats_in(element)


def _column_types(value: Any) -> list[object]:
    """The types that pyarrow, pandas or polars declare for a column or for those of a table."""
    if hasattr(value, "dtype"):
        return [value.dtype]
    if hasattr(value, "dtypes"):
        return list(value.dtypes)
    if hasattr(value, "schema"):
        return list(getattr(value.schema, "types", ()))
    return [getattr(value, "type", None)]
