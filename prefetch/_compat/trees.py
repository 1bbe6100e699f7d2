"""jaxline's and flax's helpers for the arguments and results of pmap."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prefetch._batch.leaves import Arrays, Leaf, as_array
from prefetch._batch.padding import pad_rows
from prefetch._batch.sharding import Devices, shard, unshard
from prefetch._devices import transfer
from prefetch._devices.mesh import PMAP_AXIS, for_pmap
from prefetch._interop import lazy_jax, narrowing
from prefetch._types import Shape


def replicate(tree: Any, devices: Devices = None, axis_name: str = PMAP_AXIS) -> Any:
    """Puts a copy of each leaf on each device, along a new leading axis.

    Examples:
        >>> prefetch.replicate({"step": 0})["step"].shape == (jax.local_device_count(),)
        True

    Values pass through host memory, and are narrowed as in `to_device`. It works under `jit` too.
    """
    return jax.tree.map_with_path(functools.partial(_copies, for_pmap(devices, axis_name)), tree)


def bcast_local_devices(value: Any) -> Any:
    """`replicate`, on the local devices."""
    return replicate(value)


def get_first(xs: Any) -> Any:
    """The first device's copy of each leaf: `x[0]`, with nothing moved between devices.

    Examples:
        >>> prefetch.get_first(prefetch.bcast_local_devices(7))
        Array(7, dtype=int32)

    The result stays valid when `xs` is donated, and can meet sharded arrays in a jitted call.
    """
    return jax.tree.map(_first_row, xs)


def unreplicate(tree: Any) -> Any:
    """`get_first`, but as in flax, a leaf with no device axis is given whole.

    That is a scalar, or an array whose sharding replicates it over several devices.
    """

    def one(x: Any) -> Any:
        if is_concrete(x) and x.is_fully_replicated:
            if x.ndim == 0 or (x.sharding.num_devices > 1 and jax.local_device_count() > 1):
                with lazy_jax.without_mesh():
                    return x.addressable_shards[0].data.copy()
        return _first_row(x) if np.ndim(x) else x

    return jax.tree.map(one, tree)


def pad_shard_unpad(
    wrapped: Callable[..., Any],
    static_argnums: Collection[int] = (0,),
    static_argnames: Collection[str] = (),
    static_return: bool = False,
) -> Callable[..., Any]:
    """Lets a pmapped function take a batch of any size: pads, shards, calls it, and undoes both.

    Examples:
        >>> scale = prefetch.pad_shard_unpad(jax.pmap(lambda w, x: w * x, in_axes=(None, 0)))
        >>> scale(2, np.arange(3))
        array([0, 2, 4], dtype=int32)

    Args:
        wrapped: Takes and returns arrays in pmap's layout.
        static_argnums: Positional arguments to pass on untouched, such as the parameters.
        static_argnames: Keyword arguments to pass on untouched.
        static_return: Whether to return the result untouched, rather than as NumPy rows.

    Returns:
        A function that also takes `min_device_batch`, the fewest rows to pad each device's share
        to, which saves a compile for the last batch.
    """

    @functools.wraps(wrapped, updated=())
    def call(*args: Any, min_device_batch: int | None = None, **kwargs: Any) -> Any:
        static = {*static_argnums, *static_argnames}
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        arrays = Arrays({key: given[key] for key in given if key not in static}, "arguments")
        rows = arrays.rows()
        count = jax.local_device_count()
        size = count * max(-(-rows // count), min_device_batch or 0)
        given |= shard(arrays.map(lambda leaf: _padded(leaf, size)), count)
        out = wrapped(*[given[i] for i in range(len(args))], **{key: given[key] for key in kwargs})
        if static_return:
            return out
        return jax.tree.map(lambda x: unshard(to_host(x))[:rows], out)

    return call


def _padded(leaf: Leaf, size: int) -> Any:
    """On the host, so that each new number of rows costs no compile."""
    array = np.asarray(leaf.array)
    narrowing.check(leaf.name, array, lazy_jax.jax_dtype(array.dtype))  # pmap would not.
    return pad_rows(leaf._replace(array=to_host(leaf.array)), size)


def _copies(sharding: jax.sharding.Sharding, path: Any, value: Any) -> Any:
    """For a leaf of a pytree as JAX sees it: unlike in a batch, a scalar counts."""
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


def _first_row(x: Any) -> Any:
    """`x[0]`, computed on the device that has it, in memory of its own."""
    if not is_concrete(x) or x.ndim == 0:
        return x[0]
    if not (x.is_fully_addressable or x.is_fully_replicated):
        return x[0]  # A collective, so every host must do the same.
    shard = min(x.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    if shard.data.shape[1:] != x.shape[1:]:
        return x[0]
    block = shard.data
    with lazy_jax.without_mesh():
        if x.sharding.num_devices > 1:
            is_weak = not lazy_jax.is_key(x) and x.weak_type
            with contextlib.suppress(ValueError):  # It has a layout or a memory of another kind.
                return _uncommitted_row_zero(block.shape, x.dtype, is_weak, shard.device)(block)
        return _row_zero(block)


@functools.lru_cache(maxsize=4096)
def _uncommitted_row_zero(shape: Shape, dtype: Any, weak_type: bool, device: Any) -> Any:
    """A jitted call cannot mix a sharded array with one that is committed to a device.

    A function that is compiled with no sharding returns an uncommitted array.
    """
    block = jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type)
    with jax.default_device(device):
        return jax.jit(_row_zero).lower(block).compile()


def _row_zero(block: jax.Array) -> jax.Array:
    return jax.lax.index_in_dim(block, 0, keepdims=False)


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def to_host(x: Any) -> Any:
    """A copy of an array that outlives donation. Typed keys have no NumPy form, so stay put."""
    if not is_concrete(x):
        return x
    if lazy_jax.is_key(x) or not x.is_fully_addressable:
        return transfer.copy_in_place(x)
    return np.array(x)
