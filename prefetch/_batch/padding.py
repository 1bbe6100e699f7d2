"""Pads a batch to a fixed number of rows, and marks the real ones."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from prefetch import _checks
from prefetch._batch import marks, tree
from prefetch._batch.leaves import NUMBERS, Arrays, Leaf, OnHost, as_array, is_joined, map_leaves
from prefetch._interop import lazy_jax
from prefetch._interop.lazy_jax import is_key
from prefetch._memory.memory import ORDINARY, Memory, copy_into
from prefetch._types import AnyArray, Array, Batch, DType, Shape

DEFAULT_MASK_KEY = "mask"

OneFill = complex | Literal["edge"]
Fill = OneFill | Mapping[Any, OneFill]


def pad_and_mask(
    batch: Batch, batch_size: int | Sequence[int], *, mask_key: Hashable = None, fill: Fill = 0
) -> Batch:
    """Pads every array to `batch_size` rows and adds a mask of the real ones.

    Examples:
        >>> prefetch.pad_and_mask({"x": np.array([7, 8])}, 3)
        {'x': array([7, 8, 0]), 'mask': array([1., 1., 0.], dtype=float32)}

    Dtypes are kept, the input is never changed, and a full batch is not copied.

    Args:
        batch: Arrays with one row per example. Host fields pass through.
        batch_size: The number of rows to pad to. Of several, the smallest that fits is taken, so
            a step compiles once for each.
        mask_key: Where a mapping gets its float32 mask; `"mask"` by default. If it names an
            entry that is already there, that entry is taken as weights, of any rank, and is
            kept with zeros in the new rows.
        fill: The value of the new rows, or `"edge"` to repeat the last row, for losses that
            are NaN on zeros. Typed PRNG keys always repeat the last row. A dict gives one for
            each key, dotted when nested, with 0 for those left out. Whatever the fill, the masks,
            lengths and segment ids that this library made are 0 in the new rows.

    Returns:
        A mapping with the mask in it, or `(batch, mask)` for any other batch.
    """
    sizes = _checks.integers("batch_size", batch_size)
    check_fill(fill)
    return pad_into(batch, sizes, mask_key, fill, ORDINARY)


def pad_into(
    batch: Batch, sizes: Sequence[int], mask_key: Hashable, fill: Fill, memory: Memory
) -> Batch:
    """`pad_and_mask` with checked arguments, writing to `memory`."""
    arrays = Arrays(batch, by_dlpack=memory.by_dlpack)
    rows = arrays.rows()
    size = min((size for size in sizes if size >= rows), default=None)
    if size is None:
        raise ValueError(
            f"{arrays.leaves[0].name} has {rows} rows, too many to pad to {max(sizes)}. "
            f"Make smaller batches, or pad to at least {rows}."
        )
    if isinstance(fill, Mapping):
        arrays.check_keys("fill", fill)
    padded = arrays.map(
        lambda x: x.array if rows == size else pad_rows(x, size, _fill_of(x, fill), memory)
    )
    return with_mask(padded, np.arange(size) < rows, mask_key)


def check_fill(fill: object) -> None:
    for each in fill.values() if isinstance(fill, Mapping) else [fill]:
        if not isinstance(each, NUMBERS) and not (isinstance(each, str) and each == "edge"):
            raise ValueError(
                f"fill must be a number or 'edge', or map keys to those, not {fill!r}."
            )


def _fill_of(leaf: Leaf, fill: Fill) -> OneFill:
    if not isinstance(fill, Mapping):
        return fill
    by_key = {str(key): value for key, value in fill.items()}
    return next((by_key[key] for key in tree.keys_to(leaf.path) if key in by_key), 0)


def filled(
    name: str, shape: Shape, dtype: DType, fill: complex, memory: Memory = ORDINARY
) -> Array:
    """An array full of `fill`, which must fit `dtype`."""
    array = memory.empty(shape, dtype)
    array[...] = _fill_value(name, dtype, fill)
    return array


def _fill_value(name: str, dtype: DType, fill: complex) -> Array:
    with np.errstate(invalid="ignore"):
        value = np.array(fill).astype(dtype)
    if value.dtype.kind in "biu" and value.item() != fill:
        raise ValueError(f"{name} is {dtype}, which cannot hold fill={fill}. Use another fill.")
    return value


def pad_rows(leaf: Leaf, size: int, fill: OneFill = 0, memory: Memory = ORDINARY) -> AnyArray:
    if is_joined(leaf.array):
        raise ValueError(
            f"{leaf.name} was joined by Concat, so its rows are not examples and cannot be "
            "padded afterwards. Pass pad_last=True to the stage or loader that collates it."
        )
    mark = marks.of(leaf.array)
    fill = fill if mark.padding is None else mark.padding
    return marks.put_on_owner(_with_more_rows(leaf, size, fill, memory), mark)


def _with_more_rows(leaf: Leaf, size: int, fill: OneFill, memory: Memory) -> AnyArray:
    array = leaf.array
    rows = len(array)
    if isinstance(fill, str) or is_key(array):
        if not rows:
            raise ValueError(f"{leaf.name} has no row to repeat. Filter out empty batches.")
        if lazy_jax.is_array(array):
            return lazy_jax.in_place(lambda x: x[np.minimum(np.arange(size), rows - 1)], array)
        value = np.asarray(array)[-1]
    else:
        value = _fill_value(leaf.name, array.dtype, fill)
    if lazy_jax.is_array(array):
        extra = np.broadcast_to(value, (size - rows, *array.shape[1:]))
        return lazy_jax.in_place(lambda x: lazy_jax.module().numpy.concatenate([x, extra]), array)
    padded = memory.empty((size, *array.shape[1:]), array.dtype)
    copy_into(padded[:rows], np.asarray(array), memory)
    padded[rows:] = value
    return padded.view(OnHost) if isinstance(leaf.array, OnHost) else padded


def add_mask(batch: Batch, real: Array, mask_key: Hashable) -> Batch:
    """`with_mask`, for a batch whose padding rows are copies of examples, masks and all."""
    if np.count_nonzero(real) < len(real):  # A fifth of the time of `real.all()`.
        batch = map_leaves(lambda leaf: _blank_padding(leaf, real), batch)
    return with_mask(batch, real, mask_key)


def _blank_padding(leaf: Any, real: Array) -> Any:
    mark = marks.of(leaf)
    is_mask = mark.padding is not None and not mark.is_joined
    return marks.put(_zero_but_for(real, leaf), mark) if is_mask else leaf


def with_mask(batch: Batch, real: Array, mask_key: Hashable) -> Batch:
    """Adds the mask of the `real` rows to a batch that already has all its rows."""
    mask = marks.put(real.astype(np.float32), marks.ROW_MASK)
    if not isinstance(batch, (dict, Mapping)):  # `dict` is far quicker to check.
        return batch, mask
    key = DEFAULT_MASK_KEY if mask_key is None else mask_key
    if key not in batch:
        return tree.like(batch, {**batch, key: mask})
    if mask_key is None:
        raise ValueError(
            f"The batch already has an entry {key!r}. If it holds weights, pass "
            f"mask_key={key!r} to zero them in the new rows. If not, pass another mask_key."
        )
    weights = as_array(batch[key], (key,))
    if weights is None or weights.shape[:1] != real.shape or is_joined(weights):
        raise ValueError(
            f"mask_key names batch[{key!r}], which is not an array of weights with one row per "
            "example. Pass another mask_key."
        )
    if not real.all():
        weights = _zero_but_for(real, weights)
    elif isinstance(weights, np.ndarray):
        weights = weights.view()  # The caller's own array must not get the mark.
    return tree.like(batch, {**batch, key: marks.put(weights, marks.ROW_MASK)})


def _zero_but_for(real: Array, weights: AnyArray) -> AnyArray:
    keep = real.reshape(-1, *[1] * (weights.ndim - 1))
    zero = np.zeros((), weights.dtype)
    where = lazy_jax.module().numpy.where if lazy_jax.is_array(weights) else np.where
    return lazy_jax.in_place(lambda x: where(keep, x, zero), weights)


def blank(array: AnyArray) -> AnyArray:
    """An array like `array` and in the same place, full of zeros or of its own padding value."""
    value = marks.of(array).padding or 0
    if not lazy_jax.is_array(array):
        return marks.carry(array, np.full_like(np.asanyarray(array), value))
    full_like = lazy_jax.module().numpy.full_like
    return marks.carry(array, lazy_jax.map_shards(lambda x: full_like(x, value), array))


def has_row_mask(arrays: Arrays, mask_keys: Sequence[Hashable]) -> bool:
    """Whether a batch has a mask that the library made, or an entry under one of `mask_keys`."""
    keys = {(DEFAULT_MASK_KEY if key is None else key,) for key in mask_keys}
    return any(marks.of(x.array).is_row_mask or x.path[-1:] in keys for x in arrays.leaves)


def padding_batch(arrays: Arrays, mapped: bool) -> Batch:
    """A batch like this one, with no real row.

    It repeats the data, unless user code has seen the mask. Then any array may be a mask.
    """

    def fill(leaf: Leaf) -> AnyArray:
        is_blank = mapped or marks.of(leaf.array).padding is not None
        return blank(leaf.array) if is_blank and not is_key(leaf.array) else leaf.array

    return arrays.map(fill)
