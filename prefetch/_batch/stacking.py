"""Puts whole batches on a new leading axis."""

import numpy as np

from prefetch._batch import leaves, ragged, tree
from prefetch._batch.leaves import Arrays, Leaf, OnHost, Ragged
from prefetch._batch.limits import check_fits
from prefetch._batch.masks import Masks, find_masks
from prefetch._batch.tree import has_only_built_ins
from prefetch._interop import lazy_jax
from prefetch._memory import buffers, pieces
from prefetch._memory.memory import LARGE, Memory, copy_into
from prefetch._memory.pieces import Pieces
from prefetch._memory.stack_memory import without_pieces
from prefetch._types import AnyArray, Batch, Path

_PER_BATCH = 256  # Bytes that it takes to keep track of one.


def check_size(batch: Batch, n: int) -> None:
    """Fails if there is no room for `n` like this one."""
    found = [leaf for _, leaf, _ in tree.walk(batch, 256, 256, object_levels=0)]
    nbytes = sum(leaf.nbytes for leaf in found if isinstance(leaf, np.ndarray | Pieces))
    check_fits(f"stack({n})", n * (nbytes + _PER_BATCH), "Stack fewer batches.")


def stack_batches(batches: list[Batch], n: int, masks: Masks, memory: Memory) -> Batch:
    """`n` batches as one. If there are fewer, the rest are the last again, with a mask of zeros.

    Args:
        batches: Up to `n` batches of one structure and shape.
        n: The size of the new axis.
        masks: Those that earlier stages add.
        memory: Where the result is written.
    """
    group = [Arrays(batch, by_dlpack=memory.feeds_device) for batch in batches]
    if len(group) < n:
        group += [_fully_masked(batches, n, masks, memory)] * (n - len(group))
    fields = [arrays.fields() for arrays in group]
    _check_alike(batches, fields)
    if memory.feeds_device and not has_only_built_ins(batches[0], leaves.is_column):
        memory = without_pieces(memory)
    columns = ([each[path] for each in fields] for path in fields[0])
    return group[0].rebuild(_stack(column, memory) for column in columns)


def _fully_masked(batches: list[Batch], n: int, masks: Masks, memory: Memory) -> Arrays:
    arrays = Arrays(batches[-1], by_dlpack=memory.feeds_device)
    found = find_masks(batches[-1], arrays, masks)
    paths = {leaf.path for leaf in found}
    # A "mask" that no stage added may be one of attention, say, which no loss is weighted by.
    if not any(masks or leaf.array.ndim == 1 for leaf in found):
        raise ValueError(
            f"The last group has {len(batches)} of {n} batches, and they have no mask to mark "
            "fillers with. Put pad_last=True or pad_and_mask before stack, or pass drop_last=True."
        )

    def masked(leaf: Leaf) -> AnyArray:
        if leaf.path not in paths:
            return leaf.array
        return np.zeros(leaf.array.shape, leaf.array.dtype)

    return Arrays(arrays.map(masked))


def _check_alike(batches: list[Batch], fields: list[dict[Path, object]]) -> None:
    for i, each in enumerate(fields):
        for path in each.keys() ^ fields[0].keys():
            raise ValueError(
                f"{tree.describe(path)} is in only one of batches 0 and {i} of a group, so they "
                "cannot be stacked. Give every batch the same fields."
            )
    tree.check_static_fields(batches, leaves.is_column, "batch")


def _stack(column: list[object], memory: Memory) -> object:
    found = [field for field in column if isinstance(field, Leaf)]
    if not found:
        return None if all(field is None for field in column) else leaves.Stacked(column)
    first = found[0]
    shapes = [field.array.shape if isinstance(field, Leaf) else None for field in column]
    for i, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"{first.name} has shape {shapes[0]} in batch 0 of a group and {shape} in batch "
                f"{i}, so it cannot be stacked. Give every batch one shape, with pad_last=True, "
                "pad_and_mask or Pad(sizes=[size])."
            )
    arrays = [leaf.array for leaf in found]
    joined = pieces.join(arrays)
    if joined is not None:
        return joined
    arrays = [np.asarray(x) if isinstance(x, pieces.Pieces) else x for x in arrays]
    if any(map(lazy_jax.is_array, arrays)):
        return lazy_jax.in_place(lambda *rows: lazy_jax.module().numpy.stack(rows), *arrays)
    whole = (len(arrays), *first.array.shape)
    if len(arrays) * first.array.nbytes >= LARGE and not isinstance(first.array, Ragged):
        cuts = memory.cuts_of(first.path, whole)
        if cuts is not None and pieces.are_strided(cuts, whole):
            dtype = ragged.common_dtype(first.name, arrays)
            return pieces.cut_stack([np.asarray(x) for x in arrays], cuts, dtype, memory)
    stacked = buffers.stack_in_place(arrays)
    if stacked is None:
        dtype = ragged.common_dtype(first.name, arrays)
        stacked = memory.empty(whole, dtype)
        for row, array in zip(stacked, arrays):
            copy_into(row, np.asarray(array), memory)
    if isinstance(first.array, Ragged):
        return Ragged.of(stacked, first.array.groups, first.array.axis + 1)
    return stacked.view(OnHost) if isinstance(first.array, OnHost) else stacked
