"""Pads a batch to a fixed number of rows, marks the real ones, and takes them back out."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np

from prefetch import _checks
from prefetch._batch import tree
from prefetch._batch.leaves import NUMBERS, Arrays, Leaf, Ragged, as_array, is_key

DEFAULT_MASK_KEY = "mask"

Fill = complex | Literal["edge"]


def pad_and_mask(
    batch: chex.ArrayTree, batch_size: int, *, mask_key: Hashable = None, fill: Fill = 0
) -> Any:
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
    arrays = Arrays(batch)
    rows = arrays.rows()
    if rows > batch_size:
        raise ValueError(
            f"{arrays.leaves[0].name} has {rows} rows, too many to pad to {batch_size}. "
            f"Make smaller batches, or pad to at least {rows}."
        )
    padded = arrays.map(
        lambda leaf: leaf.array if rows == batch_size else pad_rows(leaf, batch_size, fill)
    )
    return add_mask(padded, np.arange(batch_size) < rows, mask_key)


def unpad(outputs: chex.ArrayTree, mask: chex.Array) -> Any:
    """Keeps the rows of `outputs` whose mask is not zero, as NumPy arrays.

    Examples:
        >>> prefetch.unpad(np.array([[7, 8], [9, 0]]), np.array([[1, 1], [1, 0]]))
        array([7, 8, 9])

    Args:
        outputs: Arrays whose leading axes are those of the mask.
        mask: A row mask (not weights) of shape `(B,)`, or `(D, B/D)` from `pmap`.
    """
    keep = np.asarray(mask) != 0
    if keep.ndim not in (1, 2):
        raise ValueError(f"mask has shape {keep.shape}. Pass a row mask, (B,) or (D, B/D).")

    def real_rows(leaf: Leaf) -> Any:
        if leaf.array.shape[: keep.ndim] != keep.shape:
            raise ValueError(
                f"{leaf.name} has shape {leaf.array.shape}, which does not start with the mask's "
                f"{keep.shape}. Pass only per-example outputs, with the mask of the same batch."
            )
        return leaf.array[keep] if is_key(leaf.array) else np.asarray(leaf.array)[keep]

    return Arrays(outputs, "outputs").map(real_rows)


def check_fill(fill: Any) -> None:
    if not isinstance(fill, NUMBERS) and not (isinstance(fill, str) and fill == "edge"):
        raise ValueError(f"fill must be a number or 'edge', not {fill!r}.")


def filled(name: str, shape: tuple[int, ...], dtype: Any, fill: Any) -> np.ndarray[Any, Any]:
    """An array full of `fill`, which must fit `dtype`."""
    if fill == 0:
        return np.zeros(shape, dtype)
    with np.errstate(invalid="ignore"):
        value = np.array(fill).astype(dtype)
    if value.dtype.kind in "biu" and value.item() != fill:
        raise ValueError(f"{name} is {dtype}, which cannot hold fill={fill}. Use another fill.")
    return np.full(shape, value, dtype)


def pad_rows(leaf: Leaf, size: int, fill: Fill = 0) -> Any:
    array, rows = leaf.array, len(leaf.array)
    if isinstance(array, Ragged):
        raise ValueError(
            f"{leaf.name} was joined by Concat, so its rows are not examples and cannot be "
            "padded afterwards. Fill the batch before collation, with pad_last=True."
        )
    if isinstance(fill, str) or is_key(array):
        if not rows:
            raise ValueError(f"{leaf.name} has no row to repeat. Filter out empty batches.")
        return array[np.minimum(np.arange(size), rows - 1)]
    extra = filled(leaf.name, (size - rows, *array.shape[1:]), array.dtype, fill)
    if isinstance(array, jax.Array):
        return jnp.concatenate([array, extra])
    return np.concatenate([array, extra], dtype=array.dtype)


def add_mask(batch: Any, real: np.ndarray[Any, Any], mask_key: Hashable) -> Any:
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
    if weights is None or weights.shape[:1] != real.shape or isinstance(weights, Ragged):
        raise ValueError(
            f"mask_key names batch[{key!r}], which is not an array of weights with one row per "
            "example. Pass another mask_key."
        )
    if not real.all():
        where = jnp.where if isinstance(weights, jax.Array) else np.where
        keep = real.reshape(-1, *[1] * (weights.ndim - 1))
        weights = where(keep, weights, np.zeros((), weights.dtype))
    return tree.like(batch, {**batch, key: weights})
