"""Decides where each array of a batch goes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
from jax.sharding import PartitionSpec, Sharding

from prefetch._batch import tree
from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.sharding import Devices
from prefetch._batch.tree import Path
from prefetch._devices import mesh, transfer
from prefetch._devices.staging import Staging


def to_device(batch: chex.ArrayTree, devices: Devices = None, *, sharding: Any = None) -> Any:
    """Copies the arrays of a batch to the devices.

    Examples:
        >>> batch = prefetch.to_device(prefetch.shard({"x": np.arange(16)}))
        >>> len(batch["x"].devices()) == jax.local_device_count()
        True

    The result never shares memory with the caller's arrays, and an integer that would change in
    narrowing to 32 bits is an error. Host fields pass through.

    Args:
        batch: Without `sharding`, arrays in pmap's layout: row `i` goes to device `i`.
        devices: A count or a list, in the order that pmap uses; the local devices by default.
        sharding: A `Device`, a `Sharding`, a `PartitionSpec` on the current mesh, or a tree
            prefix of those. Shapes are kept. On a mesh that spans hosts, the batch is this
            host's rows of a global array.
    """
    return Placement(devices, sharding).bind()(batch)


class Placement:
    """Checked arguments of `to_device`. The mesh and the local devices are looked up by `bind`."""

    def __init__(self, devices: Devices, sharding: Any, axis_name: str = mesh.PMAP_AXIS) -> None:
        if devices is not None and sharding is not None:
            raise ValueError("Pass devices (for pmap) or sharding (for jit), not both.")
        if devices is not None:
            mesh.for_pmap(devices, axis_name)
        self._devices, self._axis_name = devices, axis_name
        self._mesh = jax.sharding.get_mesh()
        self._targets: list[tuple[Path, Any]] | None = None
        if sharding is not None:
            self._targets = []
            tree.flatten(sharding, _is_target, self._targets)
            for path, target in self._targets:
                if target is not None and not _is_target(target):
                    raise TypeError(
                        f"{tree.describe(path, 'sharding')} is {target!r}. Pass a Device, a "
                        "Sharding or a PartitionSpec."
                    )

    def check(self) -> None:
        """Fails if a mesh is needed and there is none. Starts no backend."""
        self._shardings()

    def bind(self, ahead: int = 0, *, fresh: bool = False) -> Callable[[Any], Any]:
        """The function that places each batch, with the options of `Staging`."""
        if self._targets is None:
            target = partial(_for_pmap, mesh.for_pmap(self._devices, self._axis_name))
        else:
            target = partial(_by_prefix, self._shardings())
        staging = Staging(ahead, fresh=fresh)

        def place(batch: Any) -> Any:
            staging.next_batch()
            arrays = Arrays(batch, for_jax=True)
            return arrays.map(lambda leaf: staging.hold(transfer.put(leaf, target(leaf), staging)))

        return place

    def _shardings(self) -> dict[Path, Sharding]:
        shardings: dict[Path, Sharding] = {}
        for path, target in self._targets or ():
            if isinstance(target, PartitionSpec):
                shardings[path] = mesh.on_mesh(target, self._mesh)
            elif isinstance(target, jax.Device):
                shardings[path] = mesh.on_device(target)
            elif target is not None:
                shardings[path] = target
        return shardings


def _is_target(value: Any) -> bool:
    return isinstance(value, (PartitionSpec, Sharding, jax.Device))


def _for_pmap(sharding: Sharding, leaf: Leaf) -> Sharding:
    if len(leaf.array) != sharding.num_devices:
        raise ValueError(
            f"{leaf.name} has shape {leaf.array.shape}, but pmap needs a leading axis of "
            f"{sharding.num_devices}, one entry for each device. Reshape it with shard() first, "
            "or pass sharding= to keep its shape for jit."
        )
    return sharding


def _by_prefix(shardings: dict[Path, Sharding], leaf: Leaf) -> Sharding:
    for depth in range(len(leaf.path) + 1):
        if leaf.path[:depth] in shardings:
            return shardings[leaf.path[:depth]]
    raise ValueError(
        f"The tree of shardings has none for {leaf.name}. Add one, or pass a single sharding for "
        "the whole batch."
    )
