"""Copies a tree to every device, and takes one copy back."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prefetch._batch.leaves import Leaf, as_array
from prefetch._devices import transfer
from prefetch._interop.lazy_jax import is_key
from prefetch._types import Shape


def to_each(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Unlike a batch, this is a pytree as JAX sees it: lists are structure, and scalars count."""

    def copies(path: Any, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            rows = jnp.broadcast_to(value, (sharding.num_devices, *value.shape))
            return jax.device_put(rows, sharding)
        leaf = Leaf((), as_array(value), f"tree{jax.tree_util.keystr(path)}")
        if leaf.array is None:
            raise TypeError(
                f"{leaf.name} is a {type(value).__name__}, which cannot go on a device. "
                "Take it out of the tree first."
            )
        with jax.ensure_compile_time_eval():
            return transfer.broadcast(leaf, sharding)

    return jax.tree.map_with_path(copies, tree)


def first_row(x: Any) -> Any:
    """`x[0]`, computed on the device that has it, in memory of its own."""
    if not is_concrete(x) or x.ndim == 0:
        return x[0]
    if not (x.is_fully_addressable or x.is_fully_replicated):
        return x[0]  # A collective, so every host must do the same.
    shard = min(x.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    if shard.data.shape[1:] != x.shape[1:]:
        return x[0]
    block = shard.data
    with transfer.without_mesh():
        if x.sharding.num_devices > 1:
            is_weak = not is_key(x) and x.weak_type
            with contextlib.suppress(ValueError):  # It has a layout or a memory of another kind.
                return _uncommitted_row_zero(block.shape, x.dtype, is_weak, shard.device)(block)
        return _row_zero(block)


@functools.lru_cache(maxsize=4096)
def _uncommitted_row_zero(shape: Shape, dtype: Any, weak_type: bool, device: Any) -> Any:
    """A result that is committed to one device cannot meet a sharded array in a jitted call.

    One is left free to move if it comes from a function compiled with no sharding named.
    """
    block = jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type)
    with jax.default_device(device):
        return jax.jit(_row_zero).lower(block).compile()


def _row_zero(block: jax.Array) -> jax.Array:
    return jax.lax.index_in_dim(block, 0, keepdims=False)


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
