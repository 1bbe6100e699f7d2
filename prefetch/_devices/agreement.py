"""Lets hosts tell each other how they stand. Only the caller's thread may come here."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from prefetch._batch.leaves import Arrays, Leaf
from prefetch._devices import transfer


def exchange(*numbers: int) -> list[list[int]]:
    """Every host's numbers. They must fit in int32."""
    if jax.process_count() == 1:
        return [list(numbers)]
    with transfer.without_mesh(), jax.transfer_guard("allow"):
        gathered = multihost_utils.process_allgather(np.array(numbers, np.int32))
    return gathered.tolist()  # type: ignore[no-any-return]


def layout(arrays: Arrays) -> str:
    """What must be equal on all hosts."""
    return ", ".join(
        sorted(f"{x.name}: {x.array.dtype}{list(x.array.shape)}" for x in arrays.leaves)
    )


def digest(text: str) -> int:
    return int.from_bytes(
        hashlib.blake2b(text.encode(), digest_size=4).digest(), "big", signed=True
    )


def clone(leaf: Leaf, *, zeros: bool = False) -> Any:
    """A copy in the same place, which stays valid when the original is donated."""
    if not isinstance(array := leaf.array, jax.Array):
        return np.zeros_like(array) if zeros else array.copy()
    with jax.transfer_guard("allow"):
        return (
            transfer.map_shards(jnp.zeros_like, array) if zeros else transfer.copy_in_place(array)
        )
