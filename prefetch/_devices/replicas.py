"""Copies a tree to every device, and takes one copy back."""

from typing import Any

import jax
import numpy as np

from prefetch._batch.leaves import Leaf, as_array, is_key
from prefetch._devices import transfer


def to_each(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Unlike a batch, this is a pytree as JAX sees it: lists are structure, and scalars count."""

    def copies(path: Any, value: Any) -> Any:
        leaf = Leaf((), as_array(value), f"tree{jax.tree_util.keystr(path)}")
        if leaf.array is None:
            raise TypeError(
                f"{leaf.name} is a {type(value).__name__}, which cannot go on a device. "
                "Take it out of the tree first."
            )
        return transfer.broadcast(leaf, sharding)

    return jax.tree.map_with_path(copies, tree)


def first_row(x: Any) -> Any:
    """`x[0]`, computed on the device that has it, in memory of its own."""
    if not is_concrete(x) or x.ndim == 0:
        return x[0]
    shard = min(x.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    if shard.data.shape[1:] != x.shape[1:] or shard.index[0].start:
        return x[0]
    with transfer.without_mesh():
        return jax.lax.index_in_dim(shard.data, 0, keepdims=False)


def local_copy(x: jax.Array) -> jax.Array:
    """A replicated array on one device, in memory of its own."""
    with transfer.without_mesh():
        return x.addressable_shards[0].data.copy()  # type: ignore[no-any-return]


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def to_host(x: Any) -> Any:
    """A copy of an array that outlives donation. Typed keys have no host form, so stay put."""
    if not is_concrete(x):
        return x
    if is_key(x) or not x.is_fully_addressable:
        return transfer.copy_in_place(x)
    return np.array(x)
