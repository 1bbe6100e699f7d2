"""Lets hosts tell each other how they stand. Only the caller's thread may come here."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from prefetch._batch.leaves import Arrays, Leaf
from prefetch._devices import portable, transfer
from prefetch._types import AnyArray, Batch

_WORD = 4  # Bytes in an int32, which every backend can send.


def exchange(*numbers: int) -> list[list[int]]:
    """Every host's numbers. They must fit in int32."""
    if jax.process_count() == 1:
        return [list(numbers)]
    with transfer.without_mesh(), jax.transfer_guard("allow"):
        gathered = multihost_utils.process_allgather(np.array(numbers, np.int32))
    return gathered.tolist()  # type: ignore[no-any-return]


def borrow_model(model: Batch | None, donor: int) -> Batch | None:
    """`model`, or for a host that has none, a batch like the donor's. All hosts must call it."""
    is_donor = jax.process_index() == donor
    data = b""
    problem = None
    with transfer.without_mesh(), jax.transfer_guard("allow"):
        if is_donor:
            try:
                data = portable.dumps(model)
            except Exception as error:  # The others are waiting, and must be told.
                problem = error
        (size,) = exchange(-(-len(data) // _WORD))[donor]
        if not size:
            raise ValueError(
                f"A host has no batch at all, and one of host {donor}'s cannot be pickled for it "
                "to copy. Give every host some data, or use only picklable types in a batch."
            ) from problem
        words = np.frombuffer(data.ljust(size * _WORD, b"\0"), np.int32)
        received = multihost_utils.broadcast_one_to_all(words, is_source=is_donor)
        return portable.loads(np.asarray(received, np.int32).tobytes()) if model is None else model


def layout(arrays: Arrays) -> str:
    """What must be equal on all hosts."""
    return ", ".join(
        sorted(f"{x.name}: {x.array.dtype}{list(x.array.shape)}" for x in arrays.leaves)
    )


def text_digest(text: str) -> int:
    return int.from_bytes(
        hashlib.blake2b(text.encode(), digest_size=4).digest(), "big", signed=True
    )


def clone(leaf: Leaf, *, zeros: bool = False) -> AnyArray:
    """A copy in the same place, which stays valid when the original is donated."""
    array = leaf.array
    if not isinstance(array, jax.Array):
        return np.zeros_like(array) if zeros else array.copy()
    with jax.transfer_guard("allow"):
        return transfer.map_shards(jnp.zeros_like if zeros else jnp.copy, array)
