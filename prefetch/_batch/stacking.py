"""Puts whole batches on a new leading axis."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from prefetch._batch import leaves, marks, padding, ragged, tree
from prefetch._batch.leaves import Arrays, Leaf, OnHost, Ragged
from prefetch._batch.tree import has_only_built_ins
from prefetch._interop import lazy_jax
from prefetch._memory import buffers, pieces
from prefetch._memory.memory import LARGE, Memory, copy_into
from prefetch._memory.stack_memory import without_pieces
from prefetch._types import Batch, Path


def stack_batches(
    batches: list[Batch], n: int, mask_keys: Sequence[Hashable], mapped: bool, memory: Memory
) -> Batch:
    """`n` batches as one. If there are fewer, the rest are padding batches.

    Args:
        batches: Up to `n` batches of one structure and shape.
        n: The size of the new axis.
        mask_keys: Those under which earlier stages have added masks.
        mapped: Whether user code has seen the masks.
        memory: Where the result is written.
    """
    group = [Arrays(batch, by_dlpack=memory.by_dlpack) for batch in batches]
    if len(group) < n:
        # The user's own "mask" may be one of attention, unless it has one entry for each row.
        own = ["mask" for x in group[-1].leaves if x.path == ("mask",) and x.array.ndim == 1]
        if not padding.has_row_mask(group[-1], mask_keys or own):
            raise ValueError(
                f"The last group has {len(batches)} of {n} batches, and they have no mask to mark "
                "padding with. Put pad_last=True or pad_and_mask before stack and keep its mask, "
                "or pass drop_last=True."
            )
        filling = padding.padding_batch(group[-1], mapped or not mask_keys)
        group += [Arrays(filling)] * (n - len(group))
    fields = [arrays.fields() for arrays in group]
    _check_alike(batches, fields)
    if memory.feeds_device and not has_only_built_ins(batches[0], leaves.is_column):
        memory = without_pieces(memory)
    columns = {path: [each[path] for each in fields] for path in fields[0]}
    is_flat = type(batches[0]) is dict and all(len(path) == 1 for path in columns)
    lists = {} if is_flat else _lists_around(batches[0])
    return group[0].rebuild(
        _marked(_stack(column, memory), column[-1], lists.get(path, 0))
        for path, column in columns.items()
    )


def _lists_around(value: Any, path: Path = (), lists: int = 0) -> dict[Path, int]:
    node = None if leaves.is_column(value) else tree.split(value)
    if node is None:
        return {path: lists}
    lists += isinstance(value, list)
    found = (_lists_around(x, (*path, key), lists) for key, x in zip(node.keys, node.children))
    return {path: count for each in found for path, count in each.items()}


def _marked(stacked: object, last: object, lists: int) -> object:
    if not isinstance(last, Leaf):
        return stacked
    return marks.put(stacked, marks.of(last.array).stacked(lists))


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
                "pad_and_mask or Pad([size])."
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
