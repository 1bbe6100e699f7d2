"""Plans how an array gets to its devices, and copies it so that later writes cannot change it."""

import dataclasses
import enum
import functools
import math
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Sharding

from prefetch._batch.leaves import Leaf, Weak
from prefetch._batch.sharding import uneven_rows
from prefetch._devices import mesh
from prefetch._devices.hosts import Hosts, part_along
from prefetch._devices.mesh import spec_axes
from prefetch._devices.staging import StagingMemory
from prefetch._interop import lazy_jax, narrowing
from prefetch._interop.lazy_jax import is_key, jax_dtype, spans_hosts
from prefetch._memory import pieces
from prefetch._memory.memory import LARGE, ORDINARY, Cut, Cuts, copy_into
from prefetch._memory.pieces import Pieces
from prefetch._types import AnyArray, Array, DType, Shape

Target = Sharding | Format
_WORTH_ALIGNING = 2**17  # Bytes. Below this, a second copy by JAX costs less than aligning.


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    """How to place every array that has one shape, dtype and target."""

    target: Target
    sharding: Sharding
    shape: Shape  # Of the global array.
    batch_axis: int
    hosts: Hosts  # This host's part of that axis.
    dtype: DType


def sharding_of(target: Target) -> Sharding:
    sharding: Any = target.sharding if isinstance(target, Format) else target
    if not isinstance(sharding, Sharding):
        raise TypeError(f"{target} has no sharding. Pass Format(layout, sharding).")
    return sharding


def plan(leaf: Leaf, target: Target, batch_axis: int = 0) -> Route:
    """On a sharding that spans hosts, `leaf` is this host's part of `batch_axis`."""
    array = leaf.array
    sharding = sharding_of(target)
    shape = list(array.shape)
    hosts = Hosts(0, 1)
    if batch_axis < array.ndim and not sharding.is_fully_addressable and not spans_hosts(array):
        hosts = Hosts(*part_along(sharding, batch_axis))
        shape[batch_axis] *= hosts.count
    dtype = array.dtype if is_key(array) else jax_dtype(array.dtype)
    return Route(target, sharding, tuple(shape), batch_axis, hosts, dtype)


@functools.lru_cache(maxsize=256)
def cuts_of(route: Route) -> Cuts:
    """The different parts of this host's array that its devices take."""
    indices = route.sharding.addressable_devices_indices_map(route.shape).values()
    cuts = {cut_at(index, route) for index in indices}
    return tuple(sorted(cuts, key=lambda cut: [span.start for span in cut]))


def cut_at(index: Any, route: Route) -> Cut:
    """The part of this host's array that lies at `index` in the global one."""
    cut = [range(length)[part] for part, length in zip(index, route.shape)]
    if route.hosts.index:
        axis = route.batch_axis
        offset = route.hosts.index * route.shape[axis] // route.hosts.count
        cut[axis] = range(cut[axis].start - offset, cut[axis].stop - offset)
    return tuple(cut)


def takes_scalars(target: Target) -> bool:
    sharding = sharding_of(target)
    return not isinstance(sharding, jax.NamedSharding) or not spec_axes(sharding.spec)


def check_shape(leaf: Leaf, route: Route) -> None:
    """Fails if the devices cannot share the array equally."""
    sharding = route.sharding
    shape = route.shape
    if spans_hosts(leaf.array) or not isinstance(sharding, jax.NamedSharding):
        return
    for axis, names in enumerate(spec_axes(sharding.spec)):
        count = math.prod(sharding.mesh.shape[name] for name in names)
        if axis < len(shape) and shape[axis] % count == 0:
            continue
        if axis == route.batch_axis and axis < len(shape):
            raise ValueError(uneven_rows(leaf.name, shape[axis], count))
        raise ValueError(
            f"{leaf.name} has shape {shape}, which {sharding.spec} cannot split along axis "
            f"{axis}. Give this field a sharding of its own, in a tree of shardings."
        )


class Owner(enum.Enum):
    """Who owns the arrays of a batch, which decides whether they are copied."""

    CALLER = enum.auto()  # They may be overwritten at any time.
    LIBRARY = enum.auto()  # No user code has seen them.
    PROMISED = enum.auto()  # The caller will not change them, and has asked for no copy.


def put(
    leaf: Leaf, route: Route, memory: StagingMemory | None = None, owner: Owner = Owner.CALLER
) -> AnyArray:
    """Places an array. The caller must have left any mesh that is set."""
    array = leaf.array
    if type(array) is np.ndarray:
        return _from_host(leaf, array, route, memory, owner)
    if type(array) is Pieces and array.cuts == cuts_of(route):
        block = _on_host(leaf, array.block, route, memory, Owner.LIBRARY)
        return _send_pieces(block, route)
    if type(array) is Weak and route.sharding.is_fully_addressable:
        number = _on_host(leaf, np.asarray(array), route, None, Owner.CALLER).item()
        return jax.device_put(number, route.target, may_alias=False)
    with jax.transfer_guard("allow"):
        if lazy_jax.spans_hosts(array):
            return _keep_in_place(leaf, route)
        is_as_wanted = lazy_jax.is_array(array) and array.dtype == route.dtype
        if is_as_wanted and _on_accelerator(array) and route.sharding.is_fully_addressable:
            return _between_devices(array, route)
        if lazy_jax.is_key(array):
            return lazy_jax.through_key_data(lambda x: _put_key_data(leaf, x, route), array)
        return _from_host(leaf, np.asarray(array), route, memory, owner)


def broadcast(leaf: Leaf, sharding: Sharding) -> AnyArray:
    """Places a copy on each device, along a new leading axis."""

    def copies(array: AnyArray) -> AnyArray:
        row = leaf._replace(array=np.asarray(array)[None])
        route = plan(row, mesh.on_device(next(iter(sharding.addressable_devices))))
        one = _on_host(row, row.array, route, None, Owner.CALLER)
        shape = (sharding.num_devices, *one.shape[1:])
        return jax.make_array_from_callback(shape, sharding, lambda _: one)

    with jax.transfer_guard("allow"):
        return lazy_jax.through_key_data(copies, leaf.array)


def copy_in_place(array: jax.Array) -> AnyArray:
    """A copy on the same devices, which outlives donation and needs no other host."""
    return lazy_jax.map_shards(lambda data: data.copy(), array)


def _from_host(
    leaf: Leaf, array: Array, route: Route, memory: StagingMemory | None, owner: Owner
) -> AnyArray:
    # Unlike `device_put`, `make_array_from_callback` never runs a collective, and is the faster.
    if array.nbytes >= LARGE and pieces.are_strided(cuts_of(route), array.shape):
        narrowing.check(leaf.name, array, route.dtype)
        block = pieces.cut_array(array, cuts_of(route), route.dtype, memory or ORDINARY)
        return _send_pieces(block if memory is None else memory.prepare(block), route)
    array = _on_host(leaf, array, route, memory, owner)
    if array.nbytes < LARGE and not route.hosts.index:
        return jax.make_array_from_callback(route.shape, route.target, array.__getitem__)

    def part(index: Any) -> Array:
        return _with_dense_strides(array[pieces.index_of(cut_at(index, route))])

    return jax.make_array_from_callback(route.shape, route.target, part)


def _on_host(
    leaf: Leaf, array: Array, route: Route, memory: StagingMemory | None, owner: Owner
) -> Array:
    """The array in memory that nobody will write to, and in the dtype that JAX will use.

    JAX may read a buffer after the call has returned, and on CPU it keeps an aligned one as the
    device's memory. So an aligned copy is both safe and, on CPU, the only copy made.
    """
    if array.itemsize > route.dtype.itemsize:
        narrowing.check(leaf.name, array, route.dtype)
    if array.nbytes < _WORTH_ALIGNING and owner is Owner.CALLER:
        return array.astype(route.dtype, order="C")
    if array.dtype != route.dtype or _needs_copy(array, memory, owner):
        copy = (memory or ORDINARY).empty(array.shape, route.dtype)
        copy_into(copy, array, memory or ORDINARY)
        array = copy
    return array if memory is None else memory.prepare(array)


def _needs_copy(array: Array, memory: StagingMemory | None, owner: Owner) -> bool:
    if memory is None or array.nbytes < LARGE:
        return owner is Owner.CALLER
    if not array.flags.c_contiguous:
        return True
    if owner is Owner.CALLER:
        return not memory.has_lent(array)
    return owner is Owner.LIBRARY and memory.would_speed_up(array)


def _send_pieces(block: Array, route: Route) -> AnyArray:
    piece_at = dict(zip(cuts_of(route), map(_with_dense_strides, block)))
    return jax.make_array_from_callback(
        route.shape, route.target, lambda index: piece_at[cut_at(index, route)]
    )


def _with_dense_strides(array: Array) -> Array:
    """XLA also compares the strides of axes of length 1, which NumPy's flags ignore."""
    return array.reshape(-1).reshape(array.shape) if array.flags.c_contiguous else array


def _between_devices(array: jax.Array, route: Route) -> AnyArray:
    """In two steps: JAX ignores `may_alias` when it reshards, and a layout cannot move an array."""
    moved: jax.Array = jax.device_put(array, route.sharding)
    if route.target is route.sharding and moved.devices().isdisjoint(array.devices()):
        return moved
    if not lazy_jax.is_key(moved) and not _is_row_major(moved):
        moved = copy_in_place(moved)  # jax 0.8.3's own copy would scramble it.
    return jax.device_put(moved, route.target, may_alias=False)


def _is_row_major(array: Any) -> bool:
    order = getattr(array.format.layout, "major_to_minor", ())
    return list(order) == sorted(order)


def _keep_in_place(leaf: Leaf, route: Route) -> AnyArray:
    if not leaf.array.sharding.is_equivalent_to(route.sharding, leaf.array.ndim):
        raise ValueError(
            f"{leaf.name} already spans hosts, and moving it would take a collective. "
            "Pass this host's rows, or reshard it inside the step."
        )
    return copy_in_place(leaf.array)


def _on_accelerator(array: jax.Array) -> bool:
    # A CPU array can be a window on a NumPy buffer, and stay one even with `may_alias=False`.
    return all(device.platform != "cpu" for device in array.devices())


def _put_key_data(keys: Leaf, data: AnyArray, route: Route) -> AnyArray:
    leaf = keys._replace(array=data)
    return put(leaf, plan(leaf, route.sharding, route.batch_axis))
