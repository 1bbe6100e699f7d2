"""Placement by hand, in pmap's layout, and checksums of what has been placed."""

import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Source, opened

# The name that flax and this library use. Another would make pmap compile each step again.
AXIS = "_device_put_sharded"


@functools.cache
def sharding() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), (AXIS,)), jax.P(AXIS))


def split(batch: Any) -> Any:
    """Views with a leading axis for the devices."""
    count = sharding().num_devices
    return jax.tree.map(lambda x: np.asarray(x).reshape(count, -1, *x.shape[1:]), batch)


def put(batch: Any) -> Any:
    return jax.device_put(batch, sharding())


def split_and_put(batch: Any) -> Any:
    return put(split(batch))


def examples(batch: Any) -> Iterator[tuple[Any, ...]]:
    """The rows of a batch, which must be on all the devices."""
    leaves = jax.tree.leaves(batch)
    assert all(len(leaf.devices()) == sharding().num_devices for leaf in leaves)
    return zip(*(np.asarray(leaf).reshape(-1, *leaf.shape[2:]) for leaf in leaves))


def checksum(source: Source, batches: int) -> int:
    """Of the examples in the first batches, in whatever order."""
    total = 0
    with opened(source) as stream:
        for batch in itertools.islice(stream, batches):
            for fields in examples(batch):
                total += functools.reduce(lambda crc, field: zlib.crc32(field, crc), fields, 0)
    return total
