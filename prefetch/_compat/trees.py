"""jaxline's and flax's helpers for the arguments and results of pmap."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.padding import pad_rows
from prefetch._batch.sharding import Devices, shard, unshard
from prefetch._devices import replicas
from prefetch._devices.mesh import PMAP_AXIS, for_pmap
from prefetch._interop import lazy_jax, narrowing


def replicate(tree: Any, devices: Devices = None, axis_name: str = PMAP_AXIS) -> Any:
    """Puts a copy of each leaf on each device, along a new leading axis.

    Examples:
        >>> prefetch.replicate({"step": 0})["step"].shape == (jax.local_device_count(),)
        True
    """
    return replicas.to_each(tree, for_pmap(devices, axis_name))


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
    return jax.tree.map(replicas.first_row, xs)


def unreplicate(tree: Any) -> Any:
    """`get_first`, but as in flax, a leaf with no device axis is given whole.

    That is a scalar, or an array whose sharding replicates it over several devices.
    """

    def one(x: Any) -> Any:
        if replicas.is_concrete(x) and x.is_fully_replicated:
            if x.ndim == 0 or (x.sharding.num_devices > 1 and jax.local_device_count() > 1):
                return replicas.local_copy(x)
        return replicas.first_row(x) if np.ndim(x) else x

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
        # On the host, so that each new number of rows costs no compile.
        on_host = arrays.map(lambda leaf: replicas.to_host(leaf.array))
        given |= shard(Arrays(on_host, "arguments").map(lambda x: _padded(x, size)), count)
        out = wrapped(*[given[i] for i in range(len(args))], **{key: given[key] for key in kwargs})
        if static_return:
            return out
        return jax.tree.map(lambda x: unshard(replicas.to_host(x))[:rows], out)

    return call


def _padded(leaf: Leaf, size: int) -> Any:
    array = np.asarray(leaf.array)
    narrowing.check(leaf.name, array, lazy_jax.jax_dtype(array.dtype))  # pmap would not.
    return pad_rows(leaf, size)
