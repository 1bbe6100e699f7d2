"""Works out once, for an array of some shape and dtype, how it gets to its devices."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.sharding import Sharding

from prefetch._batch.leaves import Leaf
from prefetch._batch.sharding import uneven_rows
from prefetch._devices.hosts import Hosts, part_along
from prefetch._devices.mesh import spec_axes
from prefetch._interop.lazy_jax import is_key, jax_dtype, spans_hosts
from prefetch._memory.memory import Cut, Cuts
from prefetch._types import DType, Shape

Target = Sharding | Format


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
