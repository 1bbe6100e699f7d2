"""Sends a dataset to all the workers at once, with one copy of its arrays between them."""

import collections
import contextlib
import importlib
import itertools
import math
import os
import sys
import types
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from prefetch._interop import pytorch
from prefetch._memory import shared_files
from prefetch._processes.wire import jax_counts, pickling, program, seeds, torch_worker
from prefetch._processes.wire import strict as strictness
from prefetch._processes.wire.pickling import Bytes, Extent, Packer, Packet
from prefetch._processes.wire.program import Call
from prefetch._types import Array

# The address and size of the array under some views.
OwnerKey = tuple[int, int]

_LEAST_SHARED = 1024
_SAMPLES = 16
_SAMPLE_BYTES = 64

# In a worker, the mappings of the files that came by name. Each holds one descriptor.
mapped_files: weakref.WeakSet[Any] = weakref.WeakSet()


class Shipment(NamedTuple):
    """Where a pickle and its arrays lie in an `Arena`, and the class tokens that it teaches.

    Attributes:
        modules: Those that unpickling will import.
        strict: Whether its receiver can do without worker processes.
    """

    pickled: Extent
    blobs: list[Extent]
    tokens: frozenset[int]
    modules: tuple[str, ...]
    strict: bool


class Arena:
    """A file in memory that the parent writes, and that workers map copy-on-write."""

    def __init__(self) -> None:
        self.descriptor = shared_files.new_file(0)
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def store(
        self, value: object, on_module: Callable[[str], None] = lambda _: None, strict: bool = False
    ) -> Shipment:
        """Overwrites the last value, of which no process may still hold a view.

        Raises:
            Unfaithful: If `strict`, and a copy would not serve as the original does.
        """
        room = strictness.room_for_a_copy() + os.fstat(self.descriptor).st_size if strict else None
        shipper = Shipper(on_module=on_module, room=room)
        packet = shipper.pack_work(value)
        if torn := shipper.torn():  # Rare enough to be worth a second pass.
            shipper = Shipper(torn, room=room)
            packet = shipper.pack_work(value)
        strictness.check_size(packet.size(), math.inf if room is None else room)
        spans = []
        end = 0
        for chunk in [np.frombuffer(packet.pickled, np.uint8), *packet.blobs]:
            assert not isinstance(chunk, Extent)
            span = Extent(shared_files.aligned(end), len(chunk))
            self._write(chunk.data, span.offset)
            spans.append(span)
            end = span.offset + span.size
        tokens = frozenset(shipper.introduced)
        return Shipment(spans[0], spans[1:], tokens, tuple(shipper.modules), strict)

    def _write(self, data: memoryview, offset: int) -> None:
        while len(data):
            written = os.pwrite(self.descriptor, data[: 2**30], offset)
            data = data[written:]
            offset += written


def map_privately(descriptor: int) -> Bytes:
    """An arena's bytes. Changes to them stay in this process."""
    return np.frombuffer(shared_files.map_file(descriptor, private=True), np.uint8)


def unpack_shipment(shipment: Shipment, arena: Bytes) -> tuple[Any, list[Any]]:
    """The value, and the RNGs in it."""
    pickled: Any = pickling.resolve(shipment.pickled, arena)
    value, rngs = pickling.unpack(Packet(pickled, shipment.blobs), arena)
    return value, rngs


class Shipper(Packer):
    """Sends views of a mapped file by its name, and overlapping views as the array under them.

    Args:
        as_wholes: Owners that are known to have views which overlap.
        on_module: Is told each module that unpickling will import, as soon as it is met.
        room: How many bytes it may copy. If given, it raises `Unfaithful` where that applies.

    Attributes:
        modules: Those that it has met so far.
    """

    def __init__(
        self,
        as_wholes: Container[OwnerKey] = (),
        on_module: Callable[[str], None] = lambda _: None,
        room: float | None = None,
    ) -> None:
        super().__init__(_LEAST_SHARED, set())
        self._room = room
        self._copied = 0
        self._rngs: list[object] = []
        self._rng_types = seeds.rng_types()
        self._program: program.Program | None = None
        self._has_jax_counts = False
        self.modules: dict[str, None] = {}
        self._as_wholes = as_wholes
        self._on_module = on_module
        self._apart: dict[OwnerKey, list[Array]] = {}  # The views that have gone on their own.
        self._bytes: collections.Counter[OwnerKey] = collections.Counter()
        self._wholes: dict[OwnerKey, object] = {}

    def pack_work(self, work: object) -> Packet:
        """With the program's globals that its code names, and a list of the RNGs in it all."""
        self._program = program.Program(self._can_send, self._bind_to_module)
        try:
            return self.pack((work, self._rngs))  # The list fills as the work is pickled.
        finally:
            self._program = None  # It refers back, and the cycle would keep the work alive.

    def torn(self) -> set[OwnerKey]:
        """The owners whose views share memory here, but would not in the packet."""
        return {
            key
            for key, views in self._apart.items()
            if key in self._wholes or (len(views) > 1 and _overlap(views))
        }

    def reduce_array(self, array: Array) -> Any:
        owner = _owner(array)
        ordinary = type(array) in (np.ndarray, np.memmap) and pickling.is_raw(array)
        if not ordinary or not array.size or not owner.flags.forc or owner.dtype.hasobject:
            return self._copy(array)
        start = owner.ctypes.data
        key = (start, owner.nbytes)
        if key not in self._bytes and (file := _mapped_file(owner)):
            self._wholes[key] = file
        self._bytes[key] += array.nbytes
        if key not in self._wholes:
            if self._bytes[key] <= owner.nbytes and key not in self._as_wholes:
                self._apart.setdefault(key, []).append(array)
                return self._copy(array)
            self._wholes[key] = _Whole(owner)
        whole = self._wholes[key]
        offset = array.ctypes.data - start
        return _view, (whole, array.shape, array.dtype, offset, array.strides, type(array))

    def _copy(self, array: Array) -> Any:
        if self._room is not None:
            owner = _owner(array)
            if getattr(owner, "mode", None) != "c":  # A memmap whose changes are private.
                strictness.check_buffer(owner.base)
            self._copied += array.nbytes
            strictness.check_size(self._copied, self._room)  # Before a strided view is gathered.
        return super().reduce_array(array)

    def reducer_override(self, value: Any) -> Any:
        if self._room is not None:
            strictness.check_object(value)
        if pytorch.is_plain_tensor(value):
            self._note_module("torch")
            return torch_worker.reduce_tensor(value, over_storage=True)
        if isinstance(value, _Whole):
            return self._copy(value.flat)
        kind = type(value)
        if issubclass(kind, program.CODE_TYPES):
            return self._reduce_code(value)
        if issubclass(kind, self._rng_types):
            self._rngs += seeds.owned_rngs([value])
        recipe = super().reducer_override(value)
        if recipe is NotImplemented and _forwards_attributes(kind):
            function, arguments, state, *items = value.__reduce_ex__(5)
            return function, arguments, state, *items, _set_attributes
        return recipe

    def _reduce_code(self, code: Any) -> Any:
        """A function, class or module. The updates that it needs go along, as its state."""
        name: str = getattr(code, "__name__", "")
        if name in jax_counts.PATCHED and code is getattr(sys.modules.get("jax"), name, None):
            return getattr, (self._with_jax_counts(Call(importlib.import_module, "jax")), name)
        updates: list[Any] = []
        if self._program is not None:
            updates = self._program.updates_for(code)
            if not self._has_jax_counts and jax_counts.are_used(code, self._program.names):
                updates.insert(0, self._with_jax_counts(None))
        recipe = super().reducer_override(code)
        if recipe is NotImplemented and isinstance(code, types.ModuleType):
            is_by_value = code.__name__ in cloudpickle.list_registry_pickle_by_value()
            if sys.modules.get(code.__name__) is not code or is_by_value:
                return recipe
            self._note_module(code.__name__)
            recipe = importlib.import_module, (code.__name__,)
        elif recipe is NotImplemented:
            self._note_module(code.__module__)
            if updates:
                recipe = program.find, (code.__module__, code.__qualname__)
        if not updates:
            return recipe
        if len(recipe) == 2:
            return *recipe, updates, None, None, _last
        return *recipe[:2], Call(_last, updates, recipe[2]), *recipe[3:]

    def _with_jax_counts(self, value: object) -> Call:
        self._has_jax_counts = True
        return Call(_last, Call(jax_counts.adopt, jax_counts.of_parent()), value)

    def _can_send(self, value: object) -> bool:
        try:
            Shipper(room=self._room).pack(value)
        except strictness.Unfaithful:
            return True  # So that it raises, since the imported value may be out of date.
        except Exception:
            return False
        return True

    def _bind_to_module(self, module: types.ModuleType) -> None:
        """Its lambdas go by value. They get the worker's module as their globals, not a copy."""
        self._note_module(module.__name__)
        variables = Call(vars, Call(importlib.import_module, module.__name__))
        self.globals_ref.setdefault(id(vars(module)), variables)

    def _note_module(self, name: str) -> None:
        if name not in self.modules:
            self.modules[name] = None
            self._on_module(name)


def _last(*values: object) -> object:
    return values[-1]


def _forwards_attributes(kind: Any) -> bool:
    """Asking its empty copy for `__setstate__`, as pickle does, would recurse without end."""
    if not hasattr(kind, "__getattr__") or hasattr(kind, "__setstate__"):
        return False
    is_plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return is_plain and kind not in Packer.dispatch_table


def _set_attributes(instance: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)


class _Whole:
    """Unpickles as the bytes of an array."""

    def __init__(self, owner: Array) -> None:
        self.flat = np.asarray(owner).ravel("K").view(np.uint8)


def _overlap(views: list[Array]) -> bool:
    bounds = sorted(map(np.lib.array_utils.byte_bounds, views))
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(bounds))


class _File(NamedTuple):
    """Unpickles as the bytes of a file, mapped."""

    path: str
    mode: str
    offset: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_file, tuple(self)


def _map_file(path: str, mode: Any, offset: int, size: int) -> Array:
    array = np.memmap(path, np.uint8, mode, offset, (size,))
    mapped_files.add(array.base)
    return array


def _owner(array: Array) -> Array:
    owner = array
    base: Any = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            owner = base
        base = getattr(base, "base", None)  # A strided view has a plain object in its chain.
    return owner


def _mapped_file(owner: Array) -> _File | None:
    """The file that `owner` maps, if it still has that name and `owner` holds no change to it."""
    if not isinstance(owner, np.memmap) or not owner.filename or owner.mode == "c":
        return None
    path = os.path.abspath(owner.filename)
    flat = np.asarray(owner).ravel("K").view(np.uint8)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for start in np.linspace(0, max(0, len(flat) - _SAMPLE_BYTES), _SAMPLES, dtype=np.int64):
            sample = flat[start : start + _SAMPLE_BYTES].tobytes()
            if os.pread(file.fileno(), len(sample), owner.offset + start) != sample:
                return None
        return _File(path, "r" if owner.mode == "r" else "r+", owner.offset, owner.nbytes)
    return None


def _view(whole: Array, shape: Any, dtype: Any, offset: int, strides: Any, kind: type) -> Array:
    if kind is np.ndarray or not isinstance(whole, np.memmap):
        return np.ndarray(shape, dtype, whole, offset, strides)
    view: Any = np.ndarray.__new__(np.memmap, shape, dtype, whole, offset, strides)
    view.__array_finalize__(whole)  # For `filename` and `flush`.
    return view  # type: ignore[no-any-return]
