"""Which rows of a global batch belong to this host."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax

from prefetch import _checks
from prefetch._devices.mesh import on_mesh, spec_axes


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This host's share of every global batch: part `index` of `count` equal parts.

    Examples:
        >>> loader = prefetch.DataLoader(range(8), batch_size=4, hosts=prefetch.Hosts(1, 2))
        >>> [batch.tolist() for batch in loader]
        [[2, 3], [6, 7]]
    """

    index: int
    count: int

    def __post_init__(self) -> None:
        if _checks.integer("index", self.index) >= _checks.integer("count", self.count, 1):
            raise ValueError(f"index must be below count, but is {self.index} of {self.count}.")

    @classmethod
    def current(cls) -> Self:
        """One part for each JAX process."""
        return cls(jax.process_index(), jax.process_count())

    @classmethod
    def of(cls, sharding: jax.sharding.Sharding | jax.sharding.PartitionSpec) -> Self:
        """The part that this host's devices hold. Hosts that replicate each other share one.

        Raises:
            ValueError: If the hosts do not hold equal, contiguous ranges of rows.
        """
        if isinstance(sharding, jax.sharding.PartitionSpec):
            sharding = on_mesh(sharding)
        if not isinstance(sharding, jax.sharding.Sharding):
            raise TypeError(f"Hosts.of takes a Sharding or a PartitionSpec, not {sharding!r}.")
        return cls(*part_along(sharding, 0))


class Share(NamedTuple):
    """Says that a pipeline yields only this host's rows of each global batch."""

    hosts: Hosts
    exact: bool  # False once user code may have added arrays that are the same on every host.


# For a loader that was given no `hosts`, and so reads the same rows on every host.
UNSPLIT = Share(Hosts(0, 1), exact=False)


@functools.lru_cache(maxsize=64)
def part_along(sharding: jax.sharding.Sharding, axis: int) -> tuple[int, int]:
    """Which part of `axis` this host's devices hold, and of how many."""
    rows = sharding.num_devices
    rank = len(spec_axes(sharding.spec)) if isinstance(sharding, jax.NamedSharding) else 0
    shape = (rows,) * max(axis + 1, rank)
    held = collections.defaultdict(set)
    device: Any
    for device, index in sharding.devices_indices_map(shape).items():
        held[device.process_index].add(index[axis].indices(rows)[:2])
    return part(held, rows, jax.process_index())


def part(held: Mapping[Any, set[tuple[int, int]]], rows: int, host: Any) -> tuple[int, int]:
    """The index and count for `host`, given the ranges of `rows` rows that each host holds."""
    runs = {name: (min(ranges)[0], max(ranges)[1]) for name, ranges in held.items()}
    size = rows // len(set(runs.values()))
    for name, (start, stop) in runs.items():
        total = sum(end - begin for begin, end in held[name])
        if total != size or stop - start != size or start % size:
            raise ValueError(
                f"On this sharding, host {name} holds rows {sorted(held[name])} of every {rows}, "
                "but each host must hold one unbroken, equal run. Order the mesh's devices by "
                "process along the batch axis."
            )
    if host not in runs:
        raise ValueError("This host has no device in the sharding. Use a mesh that includes it.")
    return runs[host][0] // size, rows // size
