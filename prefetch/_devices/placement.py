"""Decides where each array of a batch goes."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import PartitionSpec, Sharding

from prefetch import _checks
from prefetch._batch import marks, tree
from prefetch._batch.leaves import Arrays, Leaf, OnHost
from prefetch._batch.sharding import Devices
from prefetch._devices import mesh, transfer
from prefetch._devices.hosts import UNSPLIT, Share
from prefetch._devices.staging import StagingMemory
from prefetch._devices.transfer import Owner, Route, Target
from prefetch._interop.lazy_jax import spans_hosts, without_mesh
from prefetch._memory.memory import LARGE, Cuts
from prefetch._types import Batch, Path, Shape

Keys = str | Iterable[Hashable]

_MOST_LAYOUTS = 256
_TARGETS = (PartitionSpec, Sharding, Format, jax.Device)


def to_device(
    batch: Batch,
    devices: Devices = None,
    *,
    sharding: Any = None,
    batch_axis: int = 0,
    on_host: Keys = (),
) -> Batch:
    """Copies the arrays of a batch to the devices.

    Examples:
        >>> batch = prefetch.to_device(prefetch.shard({"x": np.arange(16)}))
        >>> len(batch["x"].devices()) == jax.local_device_count()
        True

    The result never shares memory with the caller's arrays. Host fields pass through. A mapping
    that JAX cannot look into, such as a `UserDict`, becomes a dict.

    Without `jax_enable_x64`, arrays are narrowed to 32 bits. That raises `ValueError` if a value
    would wrap or overflow, if an array of whole numbers below 2**63 would change, or if values
    beyond 2**24 would merge so that an array loses half of its distinct values.

    Args:
        batch: Without `sharding`, arrays in pmap's layout: row `i` goes to device `i`.
        devices: A count or a list, in the order that pmap uses; the local devices by default.
        sharding: A `Device`, a `Sharding`, a `Format`, a `PartitionSpec` on the current mesh, or
            a tree prefix of those. Shapes are kept. A scalar is placed only if the tree names it.
        batch_axis: On a mesh that spans hosts, the batch is this host's part of a global array
            along this axis.
        on_host: Keys, dotted when nested, that stay NumPy in their own dtype. They are still
            padded and sharded with their rows. `split_host_fields` takes them out, as it must
            before the batch goes to `jit`, which would narrow them.
    """
    return Placer(Placement(devices, sharding, batch_axis=batch_axis, on_host=on_host))(batch)


class Placement:
    """Checked arguments of `to_device`. The mesh and the local devices are looked up later."""

    def __init__(
        self,
        devices: Devices,
        sharding: Any,
        axis_name: str = mesh.PMAP_AXIS,
        *,
        batch_axis: int = 0,
        on_host: Keys = (),
    ) -> None:
        if devices is not None and sharding is not None:
            raise ValueError("Pass devices (for pmap) or sharding (for jit), not both.")
        if devices is not None:
            mesh.for_pmap(devices, axis_name)
        if not isinstance(on_host, Iterable):
            raise TypeError(f"on_host must be a list of keys, not {on_host!r}.")
        self.on_host = {on_host} if isinstance(on_host, str) else set(map(str, on_host))
        self.by_dlpack = not self.on_host  # An import narrows, and on_host must not.
        self.batch_axis = _checks.integer("batch_axis", batch_axis)
        self.is_for_pmap = sharding is None
        self._devices = devices
        self._axis_name = axis_name
        self._mesh = jax.sharding.get_mesh()
        found, _ = tree.flatten(sharding, lambda x: isinstance(x, _TARGETS))
        self._given = {path: target for path, target in found.items() if target is not None}
        for path, target in self._given.items():
            if isinstance(target, Format):
                transfer.sharding_of(target)
            elif not isinstance(target, _TARGETS):
                raise TypeError(
                    f"{tree.describe(path, 'sharding')} is {target!r}. Pass a Device, a Sharding, "
                    "a Format or a PartitionSpec."
                )

    def check(self) -> None:
        """Fails if a mesh is needed and there is none. Starts no backend."""
        if not self.is_for_pmap:
            self.targets()

    def devices(self) -> list[Any]:
        """The local devices that arrays may be placed on."""
        shardings = map(transfer.sharding_of, self.targets().values())
        return [device for sharding in shardings for device in sharding.addressable_devices]

    def targets(self) -> dict[Path, Target]:
        """Where the arrays at or below each path go."""
        if self.is_for_pmap:
            return {(): mesh.for_pmap(self._devices, self._axis_name)}
        return {path: self._resolve(target) for path, target in self._given.items()}

    def _resolve(self, target: Any) -> Target:
        if isinstance(target, PartitionSpec):
            return mesh.on_mesh(target, self._mesh)
        return mesh.on_device(target) if isinstance(target, jax.Device) else target


class Placer:
    """Places the batches of one stream. It checks each layout of a batch once.

    Args:
        placement: Where the arrays go.
        memory: Where large arrays are staged; ordinary memory by default.
        ahead: How many batches are placed ahead of the caller.
        owner: Who owns the batches, which decides whether they are copied.
        find_share: Returns how the batches are split among hosts, if that is known.
    """

    def __init__(
        self,
        placement: Placement,
        memory: StagingMemory | None = None,
        ahead: int = 0,
        owner: Owner = Owner.CALLER,
        find_share: Callable[[], Share | None] = lambda: None,
    ) -> None:
        self._placement = placement
        self._targets = placement.targets()
        self._scalars = {path for path, x in self._targets.items() if transfer.takes_scalars(x)}
        self._find_share = find_share
        self._memory = memory
        self._owner = owner
        self._routes: dict[Hashable, list[Route]] = {}
        # Holding small arrays until the caller has moved on frees them on this thread instead.
        self._held: deque[list[jax.Array]] = deque(maxlen=ahead + 1 if ahead else 0)

    def __call__(self, batch: Batch) -> Batch:
        held: list[jax.Array] = []
        self._held.append(held)
        on_host = self._placement.on_host
        with jax.transfer_guard_host_to_device("allow"), without_mesh():
            arrays = Arrays(batch, for_jax=True, by_dlpack=not on_host, scalars=self._scalars)
            if not arrays.is_flat:
                arrays.check_placeable(on_host)
            sent = arrays.leaves
            if on_host:
                arrays.check_keys("on_host", on_host)
                sent = [leaf for leaf in sent if on_host.isdisjoint(tree.keys_to(leaf.path))]
            placed = {
                x.path: marks.carry(x.array, transfer.put(x, route, self._memory, self._owner))
                for x, route in zip(sent, self._routes_for(sent))
            }
            held += [placed[leaf.path] for leaf in sent if leaf.array.size < LARGE]
            if len(placed) == len(arrays.fields):
                return arrays.rebuild(placed.values())
            return arrays.map(lambda x: placed[x.path] if x.path in placed else _kept(x))

    def cuts_of(self, path: Path, shape: Shape) -> Cuts | None:
        leaf = Leaf(path, np.broadcast_to(np.uint8(0), shape))
        try:
            route = self._find_route(leaf)
            transfer.check_shape(leaf, route)
            return transfer.cuts_of(route)
        except ValueError:  # If the array does come like this, placing it will raise.
            return None

    def _find_route(self, leaf: Leaf) -> Route:
        prefixes = (leaf.path[:depth] for depth in range(len(leaf.path) + 1))
        target: Any = next((self._targets[x] for x in prefixes if x in self._targets), None)
        if target is None:
            raise ValueError(
                f"The tree of shardings has none for {leaf.name}. Add one, or pass a single "
                "sharding for the whole batch."
            )
        if self._placement.is_for_pmap and len(leaf.array) != target.num_devices:
            raise ValueError(
                f"{leaf.name} has shape {leaf.array.shape}, but pmap needs a leading axis of "
                f"{target.num_devices}, one entry for each device. Reshape it with shard() first, "
                "or pass sharding= to keep its shape for jit."
            )
        return transfer.plan(leaf, target, self._placement.batch_axis)

    def _routes_for(self, leaves: list[Leaf]) -> list[Route]:
        layout = [
            (path, x.shape, x.dtype, type(x) is not np.ndarray and spans_hosts(x))
            for path, x, _ in leaves
        ]
        key = (jax.dtypes.canonicalize_dtype(int), *layout)  # That follows jax_enable_x64.
        known = self._routes.get(key)
        if known is None:
            known = [self._find_route(leaf) for leaf in leaves]
            _check_share(self._find_share(), leaves, known)  # First: it may explain a bad shape.
            for leaf, route in zip(leaves, known):
                transfer.check_shape(leaf, route)
            if self._memory is not None:
                self._memory.expect_batch([x.size * x.dtype.itemsize for _, x, _ in leaves])
            if len(self._routes) == _MOST_LAYOUTS:
                self._routes.clear()
            self._routes[key] = known
        return known


def _kept(leaf: Leaf) -> OnHost:
    with jax.transfer_guard("allow"):
        return marks.carry(leaf.array, np.array(leaf.array).view(OnHost))


def _check_share(share: Share | None, leaves: list[Leaf], planned: list[Route]) -> None:
    """Raises if the shardings split rows among the hosts in another way than the pipeline does."""
    if share is None:
        return
    arrays = [
        (leaf.name, leaf.array.shape[route.batch_axis], route)
        for leaf, route in zip(leaves, planned)
        if not route.sharding.is_fully_addressable and not spans_hosts(leaf.array)
        if leaf.array.ndim > route.batch_axis
    ]
    split_rows = {rows for _, rows, route in arrays if route.hosts.count >= share.hosts.count}
    for name, rows, route in arrays:
        spec = getattr(route.sharding, "spec", route.sharding)
        if share is UNSPLIT and route.hosts.count > 1:
            raise ValueError(
                f"{spec} splits the rows of {name} among {route.hosts.count} hosts, but the "
                "DataLoader has no hosts=, so each global batch would repeat its examples. Pass "
                "hosts=Hosts.of(sharding), which makes batch_size global. If each host's dataset "
                "is already its own part, pass hosts=Hosts(0, 1)."
            )
        # User code may have added a constant. One of another length cannot be the batch's rows.
        has_rows = share.exact or not split_rows or rows in split_rows
        if has_rows and route.hosts.count < share.hosts.count:
            raise ValueError(
                f"This pipeline holds one of {share.hosts.count} hosts' shares of the data, but "
                f"{spec} splits axis {route.batch_axis} of {name} among {route.hosts.count}, so "
                "hosts would disagree on its rows. If the rows lie along another axis, group "
                "batches with stack() or pass batch_axis=. Otherwise split this axis across the "
                "hosts, or read with hosts=Hosts.of(sharding). Add a constant after placement."
            )
