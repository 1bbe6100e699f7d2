"""Makes one field of a batch from its value in each example."""

from operator import attrgetter, countOf
from typing import Any

import numpy as np

from prefetch._batch import foreign, leaves, ragged
from prefetch._interop import lazy_jax, pytorch
from prefetch._memory import buffers
from prefetch._memory.memory import LARGE, Memory
from prefetch._types import AnyArray, Array, DType, Path

_LARGE_ROW = 2**14  # Bytes from which an example is worth a copy that releases the GIL.


def numpy_arrays(values: list[Any], path: Path) -> list[Array]:
    return _checked_arrays(values, _as_arrays(values, path), path)


def _as_arrays(values: list[Any], path: Path) -> list[AnyArray | None]:
    foreign.check_examples(values, field_name(path))
    return [leaves.as_array(list(x) if type(x) is tuple else x, path) for x in values]


def _checked_arrays(values: list[Any], found: list[AnyArray | None], path: Path) -> list[Array]:
    arrays = []
    for i, (value, array) in enumerate(zip(values, found)):
        if array is None:
            raise ValueError(
                f"{field_name(path)} is {type(value).__name__} in example {i}, where numbers are "
                f"needed. Give it numbers in every example, or {keep_as_list(path)}."
            )
        # `[]` is float to NumPy, but a batch with no tokens at all must not change dtype.
        no_dtype = not array.size and isinstance(value, list | tuple)
        arrays.append(np.asarray(array, np.int64 if no_dtype else None))
    return arrays


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def field_name(path: Path) -> str:
    return f"Field {dotted(path)!r}" if path else "The data"


def keep_as_list(path: Path) -> str:
    collator = f"Collate({{{dotted(path)!r}: 'skip'}})" if path else "list"
    return f"keep it as a list with collate_fn={collator}"


def stack_values(values: list[Any], path: Path, memory: Memory) -> Any:
    """One array, or the list itself if it holds no numbers."""
    kinds = set(map(type, values))
    if len(kinds) == 1:
        stacked = _stack_alike(values, memory)
        if stacked is not None:
            return stacked
    if kinds == {type(None)}:
        return None
    if all(issubclass(kind, leaves.NUMBERS) for kind in kinds):
        return leaves.from_numbers(values, path)
    if leaves.are_text_or_dates(kinds):
        return values
    if lazy_jax.is_key(values[0]):
        return lazy_jax.in_place(lambda *keys: lazy_jax.module().numpy.stack(keys), *values)
    if kinds == {np.ndarray} and all(map(leaves.is_numeric, {x.dtype for x in values})):
        arrays = values
    else:
        found = _as_arrays(values, path)
        given = [array for array, x in zip(found, values) if type(x) is not list or x]
        if given and all(array is None for array in given):
            return values
        arrays = _checked_arrays(values, found, path)
    _check_shapes(arrays, path)
    return _stack_arrays(arrays, ragged.common_dtype(field_name(path), arrays), memory)


def _stack_alike(values: list[Any], memory: Memory) -> Array | None:
    """The fast path, in half of `np.stack`'s time: small values of one dtype and shape."""
    first = values[0]
    count = len(values)
    if isinstance(first, np.generic) and first.dtype.kind in "biufc":
        return np.fromiter(values, first.dtype, count)
    if pytorch.is_plain_tensor(first) and first.nbytes < _LARGE_ROW:
        stacked: Array | None = pytorch.stack_tensors(values, memory.empty)
        return stacked
    if type(first) is not np.ndarray or first.dtype.kind not in "biufc":
        return None
    if not first.size or not _are_tiny(values, memory):
        return None
    if countOf(map(attrgetter("dtype"), values), first.dtype) < count:
        return None
    if countOf(map(attrgetter("shape"), values), first.shape) < count:
        return None
    try:
        return np.ndarray((count, *first.shape), first.dtype, bytearray().join(values))
    except (TypeError, ValueError):  # One is strided, or has a dtype with no buffer format.
        return None


def _are_tiny(arrays: list[Array], memory: Memory) -> bool:
    """Whether the arrays are too small to gain from pooled memory or copy threads."""
    first = arrays[0]
    if first.nbytes >= _LARGE_ROW or buffers.buffer_of(first) is not None:
        return False
    return not memory.feeds_device or first.nbytes * len(arrays) < LARGE


def _stack_arrays(arrays: list[Array], dtype: DType, memory: Memory) -> Array:
    """The arrays have one shape."""
    in_place = buffers.stack_in_place(arrays)
    if in_place is not None:
        return in_place
    shape = arrays[0].shape
    if not shape or not arrays[0].size or _are_tiny(arrays, memory):
        return np.array(arrays, dtype)
    stacked = memory.empty((len(arrays), *shape), dtype)

    def stack_part(part: slice) -> None:
        # `np.stack` would loop in Python.
        np.concatenate(arrays[part], out=stacked[part].reshape(-1, *shape[1:]), casting="unsafe")

    memory.share(stack_part, len(arrays), stacked.nbytes)
    return stacked


def _check_shapes(arrays: list[Any], path: Path) -> None:
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            code = f"collate_fn=Collate({{{dotted(path)!r}: {{}}}})"
            if not path or type(path[-1]) is not str:
                code = "dicts as examples, with this as 'x', and collate_fn=Collate({'x': {}})"
            raise ValueError(
                f"{field_name(path)} has shape {arrays[0].shape} in example 0 and {array.shape} in "
                f"example {i}, so it cannot be stacked. {ragged.padding_advice(arrays, code)}"
            )
