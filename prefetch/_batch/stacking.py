"""Puts whole batches on a new leading axis."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from prefetch._batch import foreign, leaves, marks, padding, ragged, tree
from prefetch._batch.leaves import Arrays, Leaf, OnHost, Ragged
from prefetch._interop import lazy_jax
from prefetch._memory import buffers, pieces
from prefetch._memory.memory import LARGE, Memory, WrappedMemory, copy_into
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
    for i, arrays in enumerate(group):
        for path in arrays.fields.keys() ^ group[0].fields.keys():
            raise ValueError(
                f"{tree.describe(path)} is in only one of batches 0 and {i} of a group, so they "
                "cannot be stacked. Give every batch the same fields."
            )
    if memory.feeds_device and not tree.has_only_built_ins(batches[0], leaves.is_column):
        memory = WrappedMemory(memory)
    columns = {path: [arrays.fields[path] for arrays in group] for path in group[0].fields}
    lists = {} if all(arrays.is_flat for arrays in group) else dict(_check_nodes(batches))
    return group[0].rebuild(_field(x, lists.get(path, 0), memory) for path, x in columns.items())


def _check_nodes(values: list[Any], path: Path = (), lists: int = 0) -> Iterator[tuple[Path, int]]:
    """Checks that constants and labels agree. Yields how many lists lie around each field."""
    nodes = [node for x in values if not leaves.is_column(x) and (node := tree.split(x))]
    if len(nodes) < len(values):
        labels = [foreign.labels_of(value, 1) for value in values]
        foreign.check_labels(labels, tree.describe(path), "batch")
        yield path, lists
        return
    tree.check_constants(values, nodes, tree.describe(path), "batch")
    children = [dict(zip(node.keys, node.children)) for node in nodes]
    lists += isinstance(values[0], list)
    for key in nodes[0].keys:
        yield from _check_nodes([each.get(key) for each in children], (*path, key), lists)


def _field(column: list[Any], lists: int, memory: Memory) -> object:
    first = next((field for field in column if isinstance(field, Leaf)), None)
    if first is None:
        return None if all(field is None for field in column) else leaves.Stacked(column)
    shapes = [field.array.shape if isinstance(field, Leaf) else None for field in column]
    for i, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"{first.name} has shape {shapes[0]} in batch 0 of a group and {shape} in batch "
                f"{i}, so it cannot be stacked. Give every batch one shape, with pad_last=True, "
                "pad_and_mask or Pad([size])."
            )
    stacked = _stack(first, [leaf.array for leaf in column], memory)
    return marks.put(stacked, marks.of(column[-1].array).stacked(lists))


def _stack(first: Leaf, arrays: list[Any], memory: Memory) -> object:
    if (joined := pieces.join(arrays)) is not None:
        return joined
    arrays = [np.asarray(x) if isinstance(x, pieces.Pieces) else x for x in arrays]
    if any(map(lazy_jax.is_array, arrays)):
        return lazy_jax.in_place(lambda *rows: lazy_jax.module().numpy.stack(rows), *arrays)
    whole = (len(arrays), *first.array.shape)
    dtype = ragged.common_dtype(first.name, arrays)
    if len(arrays) * first.array.nbytes >= LARGE and not isinstance(first.array, Ragged):
        cuts = memory.cuts_of(first.path, whole)
        if cuts is not None and pieces.are_strided(cuts, whole):
            return pieces.cut_stack([np.asarray(x) for x in arrays], cuts, dtype, memory)
    stacked = buffers.stack_in_place(arrays)
    if stacked is None:
        stacked = memory.empty(whole, dtype)
        for row, array in zip(stacked, arrays):
            copy_into(row, np.asarray(array), memory)
    if isinstance(first.array, Ragged):
        return Ragged.of(stacked, first.array.groups, first.array.axis + 1)
    return stacked.view(OnHost) if isinstance(first.array, OnHost) else stacked
