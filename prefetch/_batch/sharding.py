"""Reshapes a batch to and from pmap's layout."""

from collections.abc import Sequence

import numpy as np

from prefetch import _checks
from prefetch._batch import marks
from prefetch._batch.leaves import Arrays, Leaf, Ragged, is_joined
from prefetch._interop import lazy_jax
from prefetch._memory.memory import ORDINARY, Memory
from prefetch._memory.pieces import Pieces, even_cuts
from prefetch._types import AnyArray, Batch, Device

Devices = int | Sequence[Device] | None


def shard(batch: Batch, devices: Devices = None, *, axis: int = 0) -> Batch:
    """Reshapes each array from `(B, ...)` to `(D, B/D, ...)`, as a view.

    Examples:
        >>> prefetch.shard(np.arange(4), 2)
        array([[0, 1],
               [2, 3]])

    Args:
        batch: Arrays whose rows the devices can share equally. Host fields pass through.
            Graphs that jraph has joined raise `ValueError`: stack one graph for each device.
        devices: A count or a list of devices; the local devices by default.
        axis: The axis to split. With 1, a stack `(n, B, ...)` becomes `(D, n, B/D, ...)`.
    """
    return shard_on(batch, device_count(devices), _checks.integer("axis", axis), ORDINARY)


def shard_on(batch: Batch, count: int, axis: int, memory: Memory) -> Batch:
    """`shard` with checked arguments. `memory` tells whether the result is bound for a device."""
    arrays = Arrays(batch, by_dlpack=memory.by_dlpack)
    for leaf in arrays.leaves:
        if leaf.path[-1:] == ("senders",) and count > 1:
            _check_graphs(leaf, arrays, count, axis)
    return arrays.map(lambda leaf: marks.carry(leaf.array, _split_rows(leaf, count, axis)))


def _check_graphs(senders: Leaf, arrays: Arrays, count: int, axis: int) -> None:
    """Raises for graphs that jraph has joined, whose edges name nodes by their row in the whole.

    They are accepted if each device gets as many nodes, and no edge names a node beyond those.
    """
    n_node = arrays.fields.get((*senders.path[:-1], "n_node"))
    edges = senders.array
    if not isinstance(n_node, Leaf) or edges.ndim != axis + 1 or is_joined(edges, axis):
        return
    parts = np.array_split(np.asarray(n_node.array), count, axis=-1)
    nodes = np.array([part.sum(axis=-1) for part in parts])
    if nodes.min() != nodes.max() or np.asarray(edges).max(initial=-1) >= nodes.max():
        raise ValueError(
            f"{senders.name} belongs to graphs that are joined end to end, so splitting their rows "
            f"among {count} devices would cut them apart. Pad one GraphsTuple for each device "
            f"with jraph.pad_with_graphs, and stack them with batch({count}) in place of shard."
        )


def unshard(batch: Batch) -> Batch:
    """Reshapes each array from `(D, B/D, ...)` to `(B, ...)`: the inverse of `shard`.

    Examples:
        >>> prefetch.unshard(np.array([[0, 1], [2, 3]]))
        array([0, 1, 2, 3])
    """
    return Arrays(batch).map(lambda leaf: marks.carry(leaf.array, _join_rows(leaf)))


def device_count(devices: Devices) -> int:
    if devices is None:
        return int(lazy_jax.module().local_device_count())
    if isinstance(devices, list | tuple | np.ndarray):
        return _checks.integer("The number of devices", np.size(devices), 1)
    return _checks.integer("devices, if not a list,", devices, 1)


def _split_rows(leaf: Leaf, count: int, axis: int) -> AnyArray:
    array = leaf.array
    if axis >= array.ndim:
        raise ValueError(
            f"{leaf.name} has shape {array.shape}, with no axis {axis} to split. Put stack() "
            "before shard(axis=1), and give every array one row per example."
        )
    if is_joined(array, axis) and array.groups != count:
        raise ValueError(
            f"{leaf.name} was joined by Concat(groups={array.groups}), so splitting it among "
            f"{count} devices would cut examples apart. Use Concat(groups={count})."
        )
    if type(array) is Pieces and array.cuts == even_cuts(array.shape, count, axis):
        return array.sharded()
    if isinstance(array, (Ragged, Pieces)):
        array = np.asarray(array)
    rows = array.shape[axis]
    if rows % count:
        raise ValueError(uneven_rows(leaf.name, rows, count, axis))
    if isinstance(array, np.ndarray):
        return _split(array, count, axis)
    return lazy_jax.in_place(lambda x: _split(x, count, axis), array)


def _split(array: AnyArray, count: int, axis: int) -> AnyArray:
    shape = array.shape
    split = array.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    return split.transpose(axis, *range(axis), *range(axis + 1, split.ndim)) if axis else split


def _join_rows(leaf: Leaf) -> AnyArray:
    if leaf.array.ndim < 2:
        raise ValueError(
            f"{leaf.name} has shape {leaf.array.shape}, not (devices, rows, ...). "
            "Pass only arrays that are in pmap's layout."
        )
    devices, rows, *rest = leaf.array.shape
    return lazy_jax.in_place(lambda x: x.reshape(devices * rows, *rest), leaf.array)


def uneven_rows(name: str, rows: int, count: int, axis: int = 0) -> str:
    when = "each batch before stack" if axis else "it first"
    return (
        f"{name} has {rows} rows, which {count} devices cannot share equally.\n"
        f"Pad {when} with pad_and_mask(batch, {rows + -rows % count}), "
        "or drop short batches with drop_last=True."
    )
