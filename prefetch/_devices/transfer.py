"""Copies one array to the devices, so that nothing done to the original can reach it."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from prefetch._batch import narrowing
from prefetch._batch.lazy_jax import is_key
from prefetch._batch.leaves import Leaf, Weak
from prefetch._batch.memory import LARGE, ORDINARY, copy_into
from prefetch._batch.types import Array
from prefetch._devices import mesh, routes
from prefetch._devices.routes import Route
from prefetch._devices.staging import StagingMemory

_WORTH_ALIGNING = 2**17  # Bytes. Below this, a second copy by JAX costs less than aligning.


def put(
    leaf: Leaf, route: Route, memory: StagingMemory | None = None, private: bool = False
) -> jax.Array:
    """Places an array. `private` means that nobody will write to it again."""
    array = leaf.array
    if type(array) is Weak and route.sharding.is_fully_addressable:
        number = _on_host(leaf, route, None, private=False).item()
        return _device_put(number, route)
    if isinstance(array, np.ndarray):
        return _send(_on_host(leaf, route, memory, private), route)
    with jax.transfer_guard("allow"):
        if routes.spans_hosts(array):
            return _keep_in_place(leaf, route)
        if _on_accelerator(array) and route.sharding.is_fully_addressable:
            return _device_put(array, route)
        if is_key(array):
            return _through_key_data(leaf, lambda data: _put_key_data(data, route))
        return _send(_on_host(leaf, route, memory, private), route)


def broadcast(leaf: Leaf, sharding: Sharding) -> jax.Array:
    """Places a copy on each device, along a new leading axis."""
    with jax.transfer_guard("allow"):
        if is_key(leaf.array):
            return _through_key_data(leaf, lambda data: broadcast(data, sharding))
        row = leaf._replace(array=np.asarray(leaf.array)[None])
        device = next(iter(sharding.addressable_devices))
        one = _on_host(row, routes.plan(row, mesh.on_device(device)), None, private=False)
        shape = (sharding.num_devices, *one.shape[1:])
        return jax.make_array_from_callback(shape, sharding, lambda _: one)


def copy_in_place(array: jax.Array) -> jax.Array:
    """A copy on the same devices, which stays valid when the original is donated."""
    return map_shards(lambda data: data.copy(), array)


def map_shards(fn: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """Applies `fn` to each local shard on its own device, with no part for other hosts to play."""
    with without_mesh():
        shards = [fn(shard.data) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under a mesh, JAX refuses to compute on an array that lies on one device."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))


def _on_host(leaf: Leaf, route: Route, memory: StagingMemory | None, private: bool) -> Array:
    """The array in memory that nobody will write to, and in the dtype that JAX will use.

    JAX may read a buffer after the call has returned, and on CPU it keeps an aligned one as the
    device's memory. So an aligned copy is both safe and, on CPU, the only copy made.
    """
    array = np.asarray(leaf.array)
    if route.may_wrap:
        narrowing.check_range(leaf.name, array, array.dtype, route.dtype)
    if not private and array.nbytes < _WORTH_ALIGNING:
        return array.astype(route.dtype, order="C")
    if memory is not None and not private and array.nbytes >= LARGE:
        private = memory.has_lent(array)
    if not private or array.dtype != route.dtype:
        copy = (memory or ORDINARY).empty(array.shape, route.dtype)
        copy_into(copy, array, memory or ORDINARY)
        array = copy
    return array if memory is None else memory.prepare(array, route.device)


def _send(array: Array, route: Route) -> jax.Array:
    # Unlike `device_put`, this never runs a collective. It is also the faster.
    if route.hosts.index == 0:
        return jax.make_array_from_callback(route.shape, route.target, array.__getitem__)
    axis = route.batch_axis
    offset = route.hosts.index * array.shape[axis]

    def own_rows(index: Any) -> Array:
        start, stop, _ = index[axis].indices(route.shape[axis])
        return array[(*index[:axis], slice(start - offset, stop - offset), *index[axis + 1 :])]

    return jax.make_array_from_callback(route.shape, route.target, own_rows)


def _device_put(value: object, route: Route) -> jax.Array:
    placed: jax.Array = jax.device_put(value, route.target, may_alias=False)
    return placed


def _keep_in_place(leaf: Leaf, route: Route) -> jax.Array:
    if not leaf.array.sharding.is_equivalent_to(route.sharding, leaf.array.ndim):
        raise ValueError(
            f"{leaf.name} already spans hosts, and moving it would take a collective. "
            "Pass this host's rows, or reshard it inside the step."
        )
    return copy_in_place(leaf.array)


def _on_accelerator(array: jax.Array) -> bool:
    # A CPU array can be a window on a NumPy buffer, and stay one even with `may_alias=False`.
    return all(device.platform != "cpu" for device in array.devices())


def _put_key_data(data: Leaf, route: Route) -> jax.Array:
    return put(data, routes.plan(data, route.sharding, route.batch_axis))


def _through_key_data(leaf: Leaf, place: Callable[[Leaf], jax.Array]) -> jax.Array:
    data = place(leaf._replace(array=jax.random.key_data(leaf.array)))
    keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf.array))
    return keys
