"""Small collectives among the hosts. Only the thread that runs the step may call them."""

import hashlib
import io
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from prefetch._batch import marks
from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.unpadding import corner_of
from prefetch._devices import transfer
from prefetch._interop.lazy_jax import is_key, without_mesh
from prefetch._types import AnyArray, Array, Batch, Shape

T = TypeVar("T")

_WORD = 4  # Bytes in an int32, which every backend can send.


def exchange(*numbers: int) -> list[list[int]]:
    """Every host's numbers. They must fit in int32."""
    if jax.process_count() == 1:
        return [list(numbers)]
    return _all_gather(np.array(numbers, np.int32)).tolist()  # type: ignore[no-any-return]


def gather(what: str, make: Callable[[], T]) -> list[T]:
    """Every host's result of `make`. If it raises on one host, every host raises."""
    try:
        data = pickle.dumps(("", make()))
    except Exception as error:  # The others are waiting.
        _exchange_bytes(pickle.dumps((f"{type(error).__name__}: {error}", None)))
        raise
    errors, results = zip(*map(pickle.loads, _exchange_bytes(data)))
    for host, text in enumerate(errors):
        if text:
            raise RuntimeError(f"{what} failed on host {host}, so every host stops. {text}")
    return list(results)


def _exchange_bytes(data: bytes) -> list[bytes]:
    sizes = [size for (size,) in exchange(len(data))]
    padded = max(_WORD, 1 << max(sizes).bit_length())  # Each new size costs a compile.
    gathered = _all_gather(np.frombuffer(data.ljust(padded, b"\0"), np.int32))
    return [each.tobytes()[:size] for each, size in zip(gathered, sizes)]


def _all_gather(words: Array) -> Any:
    with without_mesh(), jax.transfer_guard("allow"):
        return multihost_utils.process_allgather(words)


def borrow_model(model: Batch | None, donor: int) -> Batch | None:
    """`model`, or on a host that has none, a batch like the donor's. All hosts must call it."""
    is_donor = jax.process_index() == donor
    data = b""
    problem = None
    with without_mesh(), jax.transfer_guard("allow"):
        if is_donor:
            try:
                data = dumps(model)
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
        return pickle.loads(np.asarray(received, np.int32).tobytes()) if model is None else model


def layout(arrays: Arrays) -> str:
    """The names, dtypes and shapes of a batch, which must be equal on all hosts."""
    described = (f"{x.name}: {x.array.dtype}{list(x.array.shape)}" for x in arrays.leaves)
    return ", ".join(sorted(described))


def text_digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), signed=True)


def clone(leaf: Leaf) -> AnyArray:
    """A copy in the same place, which stays valid when the original is donated."""
    array = leaf.array
    copy = transfer.copy_in_place(array) if isinstance(array, jax.Array) else array.copy()
    return marks.carry(array, copy)


def dumps(value: object, is_local: bool = False) -> bytes:
    file = io.BytesIO()
    _Pickler(file, is_local).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Pickles a device as its position: among the host's own if `is_local`, or else among all."""

    def __init__(self, file: io.BytesIO, is_local: bool) -> None:
        super().__init__(file)
        self._is_local = is_local

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Device):
            return _device_at, (self._is_local, _devices(self._is_local).index(value))
        if not isinstance(value, jax.Array):
            return NotImplemented
        if is_key(value):
            wrap = partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value))
            return wrap, (jax.random.key_data(value),)
        sharding = dumps(value.sharding, value.is_fully_addressable)
        shards = {corner_of(shard.index): shard.data for shard in value.addressable_shards}
        return _build, (value.shape, sharding, [np.asarray(shards[x]) for x in sorted(shards)])


def _device_at(is_local: bool, position: int) -> Any:
    return _devices(is_local)[position]


def _build(shape: Shape, pickled_sharding: bytes, blocks: list[Array]) -> jax.Array:
    """Puts the donor's blocks on this host's devices, in the same order."""
    sharding = pickle.loads(pickled_sharding)
    indices = sharding.addressable_devices_indices_map(shape).values()
    corners = sorted({corner_of(index) for index in indices})
    return jax.make_array_from_callback(
        shape, sharding, lambda index: blocks[corners.index(corner_of(index)) % len(blocks)]
    )


def _devices(is_local: bool) -> list[Any]:
    return jax.local_devices() if is_local else jax.devices()
