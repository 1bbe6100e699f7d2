"""Reshapes a batch to and from pmap's layout."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import numpy as np

from prefetch import _checks
from prefetch._batch.leaves import Arrays, Leaf, Ragged

Devices = int | Sequence[Any] | None


def shard(batch: chex.ArrayTree, devices: Devices = None) -> Any:
    """Reshapes each array from `(B, ...)` to `(D, B/D, ...)`, as a view.

    Examples:
        >>> prefetch.shard(np.arange(4), 2)
        array([[0, 1],
               [2, 3]])

    Args:
        batch: Arrays whose rows the devices can share equally. Host fields pass through.
        devices: A count or a list of devices; the local devices by default.
    """
    count = device_count(devices)
    return Arrays(batch).map(lambda leaf: split_rows(leaf, count))


def unshard(batch: chex.ArrayTree) -> Any:
    """Reshapes each array from `(D, B/D, ...)` to `(B, ...)`: the inverse of `shard`.

    Examples:
        >>> prefetch.unshard(np.array([[0, 1], [2, 3]]))
        array([0, 1, 2, 3])
    """
    return Arrays(batch).map(join_rows)


def device_count(devices: Devices) -> int:
    if devices is None:
        return jax.local_device_count()
    if isinstance(devices, list | tuple | np.ndarray):
        return _checks.integer("The number of devices", np.size(devices), 1)
    return _checks.integer("devices, if not a list,", devices, 1)


def split_rows(leaf: Leaf, count: int) -> Any:
    array, rows = leaf.array, len(leaf.array)
    if isinstance(array, Ragged):
        if array.groups != count:
            raise ValueError(
                f"{leaf.name} was joined by Concat(groups={array.groups}), so splitting it among "
                f"{count} devices would cut examples apart. Use Concat(groups={count})."
            )
        array = np.asarray(array)
    if rows % count:
        raise ValueError(
            f"{leaf.name} has {rows} rows, which {count} devices cannot share equally.\n"
            + padding_advice(rows, count)
        )
    return array.reshape(count, rows // count, *array.shape[1:])


def join_rows(leaf: Leaf) -> Any:
    if leaf.array.ndim < 2:
        raise ValueError(
            f"{leaf.name} has shape {leaf.array.shape}, not (devices, rows, ...). "
            "Pass only arrays that are in pmap's layout."
        )
    devices, rows, *rest = leaf.array.shape
    return leaf.array.reshape(devices * rows, *rest)


def padding_advice(rows: int, count: int) -> str:
    return (
        f"Pad it first with pad_and_mask(batch, {rows + -rows % count}), "
        "or drop short batches with drop_last=True."
    )
