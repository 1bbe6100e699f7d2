"""Collectives among the hosts. Only the thread that runs the step may call them."""

import hashlib
import io
import itertools
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from prefetch._batch import marks, tree
from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.unpadding import RealRows, corner_of, has_examples, unpad
from prefetch._devices import transfer
from prefetch._interop.lazy_jax import is_key, spans_hosts, through_key_data, without_mesh
from prefetch._types import AnyArray, Array, Batch, Mask, Path, Shape

T = TypeVar("T")

_WORD = 4  # Bytes in an int32, which every backend can send.
_ROWS_OF_A_HOST = 2**40  # More than any batch has.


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


def gather_rows(tree: Batch, mask: Mask) -> Batch:
    """Gives every host all the real rows, in the order of the global batch, host fields included.

    Examples:
        >>> outputs = {"y": np.array([7, 8, 0]), "name": ["a", "b"]}
        >>> prefetch.gather_rows(outputs, np.array([1, 1, 0]))
        {'y': array([7, 8]), 'name': ['a', 'b']}

    It is a collective: every host must call it, from the thread that runs the step. If it fails on
    one host, it fails on all. On a single host it is `unpad`.

    Args:
        tree: Global arrays, and this host's own arrays and lists, with a row for each of the
            mask's. Its own are pickled, so they keep their dtypes. A scalar stays this host's.
        mask: As in `unpad`. Rows that several hosts hold come once. If neither it nor any array
            spans hosts, as under `pmap`, the hosts' rows follow in the order of their processes.
    """
    if jax.process_count() == 1:
        return unpad(tree, mask)
    with without_mesh(), jax.transfer_guard("allow"):
        return _gather(tree, mask)


def _gather(outputs: Batch, mask: AnyArray) -> Batch:
    rows: RealRows
    own: dict[Path, Any] = {}

    def own_part() -> tuple[list[str], Array, dict[Path, Any]]:
        nonlocal rows
        rows = RealRows(outputs, mask)
        for path, field in rows.arrays.fields.items():
            if (kept := _own_rows(rows, path, field)) is not None:
                own[path] = kept
        names = sorted(tree.describe(x) + "*" * (x in own) for x in rows.arrays.fields)
        return names, _positions(rows), own

    names, positions, parts = zip(*gather("gather_rows", own_part))
    if any(each != names[0] for each in names):
        raise ValueError("The hosts gave gather_rows different fields. Pass the same on each.")
    wanted, order = np.unique(np.concatenate(positions), return_index=True)

    def gathered(path: Path, field: Any) -> Any:
        def rows_of(array: AnyArray) -> Any:
            if path in own:
                return _joined([part[path] for part in parts], order)
            whole = multihost_utils.process_allgather(array, tiled=True)
            return whole[np.unravel_index(wanted, rows.shape)]

        if isinstance(field, Leaf):
            return through_key_data(rows_of, field.array)
        return rows_of(field) if path in own else field

    # In one order on every host, whatever that of their keys.
    fields = rows.arrays.fields
    done = {path: gathered(path, fields[path]) for path in sorted(fields, key=tree.describe)}
    return rows.arrays.rebuild(done[path] for path in fields)


def _own_rows(rows: RealRows, path: Path, field: Any) -> Any:
    """The real rows that this host must send. None for a global array, or a field without rows."""
    if not isinstance(field, Leaf):
        return rows.of_field(path, field) if has_examples(field) else None
    rows.check_shape(field)
    data = jax.random.key_data(field.array) if is_key(field.array) else field.array
    return None if spans_hosts(data) else rows.own_rows(data, field.name)[rows.keep]


def _positions(rows: RealRows) -> Array:
    """The positions of this host's real rows in the global batch."""
    if rows.region is None:
        return np.flatnonzero(rows.keep) + jax.process_index() * _ROWS_OF_A_HOST
    positions: Array = np.ravel_multi_index(np.ix_(*rows.region), rows.shape)[rows.keep]
    return positions


def _joined(parts: list[Any], order: Array) -> Any:
    if not isinstance(parts[0], list | tuple):
        return np.concatenate(parts)[order]
    entries = list(itertools.chain(*parts))
    kind = tuple if isinstance(parts[0], tuple) else list
    return kind(entries[i] for i in order)
