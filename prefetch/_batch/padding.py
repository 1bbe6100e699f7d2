"""Pads a batch to a fixed number of rows, marks the real ones, and takes them back out."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import numpy as np

from prefetch import _checks
from prefetch._batch import host_fields, tree
from prefetch._batch.leaves import NUMBERS, Arrays, Leaf, as_array, is_joined
from prefetch._interop import lazy_jax
from prefetch._interop.lazy_jax import is_key
from prefetch._memory.memory import ORDINARY, Memory, copy_into
from prefetch._types import AnyArray, Array, Batch, DType, Shape

DEFAULT_MASK_KEY = "mask"

Fill = complex | Literal["edge"]


def pad_and_mask(
    batch: Batch, batch_size: int, *, mask_key: Hashable = None, fill: Fill = 0
) -> Batch:
    """Pads every array to `batch_size` rows and adds a mask of the real ones.

    Examples:
        >>> prefetch.pad_and_mask({"x": np.array([7, 8])}, 3)
        {'x': array([7, 8, 0]), 'mask': array([1., 1., 0.], dtype=float32)}

    Dtypes are kept, the input is never changed, and a full batch is not copied.

    Args:
        batch: Arrays with one row per example. Host fields pass through.
        batch_size: The number of rows to pad to.
        mask_key: Where a mapping gets its float32 mask; `"mask"` by default. If it names an
            entry that is already there, that entry is taken as weights, of any rank, and is
            kept with zeros in the new rows.
        fill: The value of the new rows, or `"edge"` to repeat the last row, for losses that
            are NaN on zeros. Typed PRNG keys always repeat the last row.

    Returns:
        A mapping with the mask in it, or `(batch, mask)` for any other batch.
    """
    batch_size = _checks.integer("batch_size", batch_size, 1)
    check_fill(fill)
    return pad_into(batch, batch_size, mask_key, fill, ORDINARY)


def pad_into(batch: Batch, size: int, mask_key: Hashable, fill: Fill, memory: Memory) -> Batch:
    """`pad_and_mask` with checked arguments, writing to `memory`."""
    arrays = Arrays(batch, by_dlpack=memory.feeds_device)
    rows = arrays.rows()
    if rows > size:
        raise ValueError(
            f"{arrays.leaves[0].name} has {rows} rows, too many to pad to {size}. "
            f"Make smaller batches, or pad to at least {rows}."
        )
    if rows == size:
        padded = arrays.map(lambda leaf: leaf.array)
    else:
        padded = arrays.map(lambda leaf: pad_rows(leaf, size, fill, memory))
    return add_mask(padded, np.arange(size) < rows, mask_key)


def unpad(outputs: Batch, mask: AnyArray) -> Batch:
    """Keeps the rows of `outputs` whose mask is not zero, as NumPy arrays.

    Examples:
        >>> prefetch.unpad(np.array([[7, 8], [9, 0]]), np.array([[1, 1], [1, 0]]))
        array([7, 8, 9])

    Args:
        outputs: Arrays whose leading axes are those of the mask. A list beside them, such as
            one of names, loses the same rows if it has an entry for each row, padding aside.
        mask: A row mask (not weights) of shape `(B,)`, or `(D, B/D)` from `pmap`.
    """
    keep = np.asarray(mask) != 0
    if keep.ndim not in (1, 2):
        raise ValueError(
            f"mask has shape {keep.shape}. Pass a row mask, (B,) or (D, B/D). For a stack that "
            "has been sharded on axis 1, pass one batch at a time: x[:, i] of each array."
        )

    is_row_mask = getattr(mask, "dtype", None) == np.float32 and not is_joined(mask)

    def real_rows(leaf: Leaf) -> AnyArray:
        if leaf.array.shape[: keep.ndim] != keep.shape:
            raise ValueError(
                f"{leaf.name} has shape {leaf.array.shape}, which does not start with the mask's "
                f"{keep.shape}. Pass only per-example outputs, with the mask of the same batch."
            )
        if is_joined(leaf.array) and is_row_mask:
            warnings.warn(
                f"{leaf.name} was joined by Concat, so its entries are not the rows of this mask, "
                "and real ones may be dropped. Unpad it apart, with its own mask.",
                RuntimeWarning,
                stacklevel=2,
            )
        if is_key(leaf.array):
            return lazy_jax.in_place(lambda keys: keys[keep], leaf.array)
        return np.asarray(leaf.array)[keep]

    def is_host_field(value: Any) -> bool:
        if not host_fields.has_host_rows(value):
            return False
        if not host_fields.holds_columns(value, keep.size):
            return True
        could_be_examples: bool = len(value) == keep.size
        if could_be_examples and not keep.all():
            warnings.warn(
                f"outputs has a list of {keep.size} records whose lists have {keep.size} entries, "
                "so either could be the examples. unpad has taken each record for one. If that is "
                "right, make the field a 1-D array of objects. If not, collate it with 'skip'.",
                RuntimeWarning,
                stacklevel=2,
            )
        return could_be_examples

    def real_host_rows(field: object) -> object:
        if host_fields.has_host_rows(field):
            return host_fields.keep_host_rows(field, keep)
        return field

    kept = Arrays(outputs, "outputs", is_host_field=is_host_field)
    fields = kept.fields().values()
    return kept.rebuild(real_rows(x) if isinstance(x, Leaf) else real_host_rows(x) for x in fields)


def check_fill(fill: object) -> None:
    if not isinstance(fill, NUMBERS) and not (isinstance(fill, str) and fill == "edge"):
        raise ValueError(f"fill must be a number or 'edge', not {fill!r}.")


def filled(
    name: str, shape: Shape, dtype: DType, fill: complex, memory: Memory = ORDINARY
) -> Array:
    """An array full of `fill`, which must fit `dtype`."""
    value = _fill_value(name, dtype, fill)
    array = memory.empty(shape, dtype)
    array[...] = value
    return array


def _fill_value(name: str, dtype: DType, fill: complex) -> Array:
    with np.errstate(invalid="ignore"):
        value = np.array(fill).astype(dtype)
    if value.dtype.kind in "biu" and value.item() != fill:
        raise ValueError(f"{name} is {dtype}, which cannot hold fill={fill}. Use another fill.")
    return value


def pad_rows(leaf: Leaf, size: int, fill: Fill = 0, memory: Memory = ORDINARY) -> AnyArray:
    array = leaf.array
    rows = len(array)
    if is_joined(array):
        raise ValueError(
            f"{leaf.name} was joined by Concat, so its rows are not examples and cannot be "
            "padded afterwards. Fill the batch before collation, with pad_last=True."
        )
    if isinstance(fill, str) or is_key(array):
        if not rows:
            raise ValueError(f"{leaf.name} has no row to repeat. Filter out empty batches.")
        if lazy_jax.is_array(array):
            return lazy_jax.in_place(lambda x: x[np.minimum(np.arange(size), rows - 1)], array)
        array = np.asarray(array)
        filler = array[-1]
    else:
        filler = _fill_value(leaf.name, array.dtype, fill)
    if lazy_jax.is_array(array):
        extra = np.broadcast_to(filler, (size - rows, *array.shape[1:]))
        return lazy_jax.in_place(lambda x: lazy_jax.module().numpy.concatenate([x, extra]), array)
    padded = memory.empty((size, *array.shape[1:]), array.dtype)
    copy_into(padded[:rows], np.asarray(array), memory)
    padded[rows:] = filler
    return padded


def add_mask(batch: Batch, real: Array, mask_key: Hashable) -> Batch:
    """Marks the rows for which `real` is true, in a batch that already has all its rows."""
    if not isinstance(batch, Mapping):
        return batch, real.astype(np.float32)
    key = DEFAULT_MASK_KEY if mask_key is None else mask_key
    if key not in batch:
        return tree.like(batch, {**batch, key: real.astype(np.float32)})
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
    return tree.like(batch, {**batch, key: weights})


def _zero_but_for(real: Array, weights: AnyArray) -> AnyArray:
    keep = real.reshape(-1, *[1] * (weights.ndim - 1))
    zero = np.zeros((), weights.dtype)
    if not lazy_jax.is_array(weights):
        return np.where(keep, weights, zero)
    return lazy_jax.in_place(lambda x: lazy_jax.module().numpy.where(keep, x, zero), weights)
