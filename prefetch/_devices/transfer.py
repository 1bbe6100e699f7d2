"""Copies one array to the devices, so that nothing done to the original can reach it."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from prefetch._batch.leaves import Leaf, is_key
from prefetch._batch.sharding import padding_advice
from prefetch._devices.hosts import Hosts
from prefetch._devices.staging import Staging


def put(leaf: Leaf, sharding: Sharding, staging: Staging) -> Any:
    """Places an array. On a sharding that spans hosts, it is this host's rows of a global one."""
    array = leaf.array
    hosts = Hosts(0, 1) if sharding.is_fully_addressable else Hosts.of(sharding)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        if not array.sharding.is_equivalent_to(sharding, array.ndim):
            raise ValueError(
                f"{leaf.name} already spans hosts, and moving it would take a collective. "
                "Pass this host's rows, or reshard it inside the step."
            )
        return copy_in_place(array)
    shape = (len(array) * hosts.count, *array.shape[1:])
    _check_shape(leaf, shape, sharding)
    if _on_accelerator(array) and sharding.is_fully_addressable:
        return jax.device_put(array, sharding, may_alias=False)
    if is_key(array):
        return _through_key_data(partial(put, staging=Staging()), leaf, sharding)
    private, offset = staging.private(leaf), hosts.index * len(array)

    def rows(index: Any) -> Any:
        start, stop, _ = index[0].indices(shape[0])
        return private[(slice(start - offset, stop - offset), *index[1:])]

    # Unlike `device_put`, this never runs a collective. It is also the faster.
    return jax.make_array_from_callback(shape, sharding, rows if offset else private.__getitem__)


def broadcast(leaf: Leaf, sharding: Sharding) -> Any:
    """Places a copy on each device, along a new leading axis."""
    if is_key(leaf.array):
        return _through_key_data(broadcast, leaf, sharding)
    one = Staging().private(leaf)[None]
    shape = (sharding.num_devices, *one.shape[1:])
    return jax.make_array_from_callback(shape, sharding, lambda _: one)


def copy_in_place(array: Any) -> Any:
    """A copy on the same devices, which stays valid when the original is donated."""
    return map_shards(lambda data: data.copy(), array)


def map_shards(fn: Callable[[Any], Any], array: Any) -> Any:
    """Applies `fn` to each local shard on its own device, with no part for other hosts to play."""
    with without_mesh():
        shards = [fn(shard.data) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under a mesh, JAX refuses to compute on an array that lies on one device."""
    if jax.sharding.get_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))


def _on_accelerator(array: Any) -> bool:
    # A CPU array can be a window on a NumPy buffer, and stay one even with `may_alias=False`.
    return isinstance(array, jax.Array) and all(d.platform != "cpu" for d in array.devices())


def _through_key_data(place: Callable[..., Any], leaf: Leaf, sharding: Sharding) -> Any:
    data = place(leaf._replace(array=jax.random.key_data(leaf.array)), sharding)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf.array))


def _check_shape(leaf: Leaf, shape: tuple[int, ...], sharding: Any) -> None:
    if not isinstance(sharding, jax.NamedSharding):
        return
    for axis, names in enumerate(sharding.spec):
        names = names if isinstance(names, tuple) else () if names is None else (names,)
        count = math.prod(sharding.mesh.shape[name] for name in names)
        if axis == 0 and shape[0] % count:
            raise ValueError(
                f"{leaf.name} has {shape[0]} rows, which {count} devices cannot share equally.\n"
                + padding_advice(shape[0], count)
            )
        if axis >= len(shape) or shape[axis] % count:
            raise ValueError(
                f"{leaf.name} has shape {shape}, which {sharding.spec} cannot split along axis "
                f"{axis}. Give this field a sharding of its own, in a tree of shardings."
            )
