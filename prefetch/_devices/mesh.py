"""Builds the shardings that data is placed on."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from prefetch._batch.sharding import Devices, device_count

# Each new name costs pmap a compile, so this is the one that flax uses.
PMAP_AXIS = "_device_put_sharded"


def on_mesh(spec: PartitionSpec, fallback: Mesh | None = None) -> NamedSharding:
    """`spec` on the current mesh, or else on `fallback`."""
    for mesh in (jax.sharding.get_mesh(), fallback):
        if mesh is not None and not mesh.empty:
            return NamedSharding(mesh, spec)
    raise ValueError(
        f"{spec} needs a mesh, and none is set. Make this call under jax.set_mesh(mesh), "
        "or pass jax.NamedSharding(mesh, spec)."
    )


def spec_axes(spec: PartitionSpec) -> list[tuple[str, ...]]:
    """For each axis of an array, the axes of the mesh that split it."""
    entries = spec.update(reduced=frozenset())  # With `reduced`, it cannot be iterated.
    named = [() if names is None else names for names in entries]
    return [names if isinstance(names, tuple) else (names,) for names in named]


def on_device(device: Any) -> jax.sharding.Sharding:
    # Newer JAX deprecates the class for the function, which older JAX lacks.
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def for_pmap(devices: Devices, axis_name: str = PMAP_AXIS) -> NamedSharding:
    """The sharding that pmap takes with no transfer: row `i` on device `i`."""
    local, count = jax.local_devices(), device_count(devices)
    listed = isinstance(devices, list | tuple | np.ndarray)
    chosen = tuple(np.ravel(np.array(devices))) if listed else tuple(local[:count])
    here = local[0].process_index
    if len({device for device in chosen if getattr(device, "process_index", -1) == here}) != count:
        raise ValueError(
            f"devices is {devices!r}. Pass a count up to {len(local)}, the number on this host, "
            "or a list of different devices from jax.local_devices()."
        )
    return _along_rows(chosen, axis_name)


@functools.lru_cache(maxsize=64)
def _along_rows(devices: tuple[Any, ...], axis_name: str) -> NamedSharding:
    # Not `jax.make_mesh`: its axes are Explicit, which pmap rejects.
    return NamedSharding(Mesh(np.array(devices), (axis_name,)), PartitionSpec(axis_name))
