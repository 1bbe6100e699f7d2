"""Small collectives among the hosts. Only the thread that runs the step may call them."""

import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding

from prefetch._batch import marks
from prefetch._batch.leaves import Arrays, Leaf
from prefetch._devices import mesh, transfer
from prefetch._interop.lazy_jax import is_key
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
    with transfer.without_mesh(), jax.transfer_guard("allow"):
        return multihost_utils.process_allgather(words)


def borrow_model(model: Batch | None, donor: int) -> Batch | None:
    """`model`, or on a host that has none, a batch like the donor's. All hosts must call it."""
    is_donor = jax.process_index() == donor
    data = b""
    problem = None
    with transfer.without_mesh(), jax.transfer_guard("allow"):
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
    """What must be equal on all hosts."""
    return ", ".join(
        sorted(f"{x.name}: {x.array.dtype}{list(x.array.shape)}" for x in arrays.leaves)
    )


def text_digest(text: str) -> int:
    return int.from_bytes(
        hashlib.blake2b(text.encode(), digest_size=4).digest(), "big", signed=True
    )


def clone(leaf: Leaf) -> AnyArray:
    """A copy in the same place, which stays valid when the original is donated."""
    array = leaf.array
    if not isinstance(array, jax.Array):
        return marks.carry(array, array.copy())
    with jax.transfer_guard("allow"):
        return marks.carry(array, transfer.map_shards(jnp.copy, array))


class _Place(NamedTuple):
    """A sharding, with numbers for devices."""

    devices: Array  # Positions among the host's own devices if `is_local`, or else among all.
    is_local: bool
    axis_names: tuple[str, ...]
    axis_types: Any
    spec: jax.sharding.PartitionSpec | None  # None for a single device.
    memory_kind: str | None


def dumps(batch: Batch) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(batch)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return NotImplemented
        place = _describe(value.sharding)
        shards = {_corner(shard.index): shard.data for shard in value.addressable_shards}
        blocks = [shards[corner] for corner in sorted(shards)]
        if not is_key(value):
            return _build, (value.shape, place, [np.asarray(block) for block in blocks])
        with transfer.without_mesh():
            data = [np.asarray(jax.random.key_data(block)) for block in blocks]
        shape = (*value.shape, *data[0].shape[value.ndim :])
        return _build_keys, (shape, place, data, jax.random.key_impl(value))


def _describe(sharding: Sharding) -> _Place:
    is_local = sharding.is_fully_addressable
    position = np.vectorize(_devices(is_local).index)
    if isinstance(sharding, NamedSharding):
        grid: Any = sharding.mesh
        devices = position(grid.devices)
        return _Place(
            devices, is_local, grid.axis_names, grid.axis_types, sharding.spec, sharding.memory_kind
        )
    if sharding.num_devices > 1:
        raise TypeError(f"{sharding} is not a NamedSharding.")
    devices = position(np.array(list(sharding.device_set)))
    return _Place(devices, is_local, (), (), None, sharding.memory_kind)


def _sharding(place: _Place) -> Sharding:
    devices = np.array(_devices(place.is_local))[place.devices]
    if place.spec is None:
        return mesh.on_device(devices[0])
    grid = Mesh(devices, place.axis_names, axis_types=place.axis_types)
    return NamedSharding(grid, place.spec, memory_kind=place.memory_kind)


def _build(shape: Shape, place: _Place, blocks: list[Array]) -> jax.Array:
    """Puts the donor's blocks on this host's devices, in the same order."""
    sharding = _sharding(place)
    indices = sharding.addressable_devices_indices_map(shape).values()
    corners = sorted({_corner(index) for index in indices})

    def block_at(index: Any) -> Array:
        return blocks[corners.index(_corner(index)) % len(blocks)]

    return jax.make_array_from_callback(shape, sharding, block_at)


def _build_keys(shape: Shape, place: _Place, blocks: list[Array], impl: Any) -> jax.Array:
    keys: jax.Array = jax.random.wrap_key_data(_build(shape, place, blocks), impl=impl)
    return keys


def _devices(is_local: bool) -> list[Any]:
    return jax.local_devices() if is_local else jax.devices()


def _corner(index: Any) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)
