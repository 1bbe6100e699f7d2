"""Sends a dataset to all the workers at once, with one copy of its arrays between them."""

import importlib
import io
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
from prefetch._processes.wire import jax_counts, pickling, program, rngs
from prefetch._processes.wire.pickling import Bytes, Extent, Packer, Packet
from prefetch._processes.wire.program import Call
from prefetch._processes.wire.strict import Unfaithful, check_size, room_for_a_copy
from prefetch._processes.wire.views import OwnerKey, ViewPacker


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
        room = room_for_a_copy() + os.fstat(self.descriptor).st_size if strict else None
        packet, tokens, modules = pack_work(value, on_module, room)
        spans = []
        end = 0
        for chunk in [np.frombuffer(packet.pickled, np.uint8), *packet.blobs]:
            assert not isinstance(chunk, Extent)
            span = Extent(shared_files.aligned(end), len(chunk))
            self._write(chunk.data, span.offset)
            spans.append(span)
            end = span.offset + span.size
        return Shipment(spans[0], spans[1:], tokens, modules, strict)

    def _write(self, data: memoryview, offset: int) -> None:
        while len(data):
            written = os.pwrite(self.descriptor, data[: 2**30], offset)
            data = data[written:]
            offset += written


def map_privately(descriptor: int) -> Bytes:
    """An arena's bytes. Changes to them stay in this process."""
    return np.frombuffer(shared_files.map_file(descriptor, private=True), np.uint8)


def packet_in(arena: Bytes, shipment: Shipment) -> Packet:
    pickled: Any = pickling.resolve(shipment.pickled, arena)
    return Packet(pickled, [pickling.resolve(blob, arena) for blob in shipment.blobs])


def pack_work(
    work: object, on_module: Callable[[str], None] = lambda _: None, room: float | None = None
) -> tuple[Packet, frozenset[int], tuple[str, ...]]:
    """A packet of the work and its RNGs, the class tokens that it teaches, and its modules."""
    packer = _WorkPacker(on_module, room, ())
    packet = packer.pack(work)
    if owners := packer.overlapping_owners():  # Rare enough to be worth pickling again.
        packer = _WorkPacker(on_module, room, owners)
        packet = packer.pack(work)
    if room is not None:
        check_size(packet.size(), room)
    return packet, frozenset(packer.introduced), tuple(packer.modules)


class _WorkPacker(ViewPacker):
    """Also sends the program's globals that the work's code names, and lists the RNGs in it all."""

    def __init__(
        self, on_module: Callable[[str], None], room: float | None, as_wholes: Container[OwnerKey]
    ) -> None:
        super().__init__(room, as_wholes)
        self.modules: dict[str, None] = {}
        self._on_module = on_module
        self._rngs: list[object] = []
        self._rng_types = rngs.kinds()
        self._has_jax_counts = False
        self._plain: set[type] = set()  # Classes whose instances are all left to pickle.

    def pack(self, value: object) -> Packet:
        self._program = program.Program(self._can_send, self._bind_to_module)
        try:
            return super().pack((value, self._rngs))  # The list fills as the work is pickled.
        finally:
            del self._program  # It refers back, and the cycle would keep the work alive.

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._plain:  # A dataset may hold millions.
            return NotImplemented
        if pytorch.is_plain_tensor(value):
            self._note_module("torch")
        if issubclass(kind, program.CODE_TYPES):
            return self._reduce_code(value)
        if issubclass(kind, self._rng_types):
            self._rngs += rngs.among([value])
        reduction = super().reducer_override(value)
        if reduction is NotImplemented and _forwards_attributes(kind):
            function, arguments, state, *items = value.__reduce_ex__(5)
            return function, arguments, state, *items, _set_attributes
        if reduction is NotImplemented and not _may_differ_by_instance(kind, self._rng_types):
            self._plain.add(kind)
        return reduction

    def _reduce_code(self, code: Any) -> Any:
        """A function, class or module. The updates that it needs go along, as its state."""
        name: str = getattr(code, "__name__", "")
        if name in jax_counts.PATCHED and code is getattr(sys.modules.get("jax"), name, None):
            return getattr, (self._with_jax_counts(Call(importlib.import_module, "jax")), name)
        updates = self._program.updates_for(code)
        if not self._has_jax_counts and jax_counts.are_used(code, self._program.names):
            updates.insert(0, self._with_jax_counts(None))
        reduction = super().reducer_override(code)
        if reduction is NotImplemented and isinstance(code, types.ModuleType):
            is_by_value = code.__name__ in cloudpickle.list_registry_pickle_by_value()
            if sys.modules.get(code.__name__) is not code or is_by_value:
                return reduction
            self._note_module(code.__name__)
            reduction = importlib.import_module, (code.__name__,)
        elif reduction is NotImplemented:
            self._note_module(code.__module__)
            if updates:
                reduction = program.find, (code.__module__, code.__qualname__)
        if not updates:
            return reduction
        if len(reduction) == 2:
            return *reduction, updates, None, None, _last
        return *reduction[:2], Call(_last, updates, reduction[2]), *reduction[3:]

    def _with_jax_counts(self, value: object) -> Call:
        self._has_jax_counts = True
        return Call(_last, Call(jax_counts.adopt, jax_counts.of_parent()), value)

    def _can_send(self, value: object, name: str) -> bool:
        try:
            ViewPacker(self.room).pack(value)
        except Unfaithful as error:  # The value that the import gives it may be out of date.
            error.in_global = value, f"`{name}`"
            raise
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


def _may_differ_by_instance(kind: type, rng_types: tuple[type, ...]) -> bool:
    """Whether the packers might treat another instance specially, though they did not this one."""
    is_array = hasattr(kind, "__array__")
    return is_array or issubclass(kind, (*rng_types, io.IOBase, memoryview))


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
