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

from prefetch._interop import pytorch
from prefetch._memory import shared_files
from prefetch._processes.wire import blame, jax_counts, modules, pickling, program, rngs, views
from prefetch._processes.wire.pickling import Call, Extent, Packer, Packet


class Shipment(NamedTuple):
    """The pickled work, with a list of the RNGs in it.

    Attributes:
        tokens: The classes that it introduces.
        modules: Those that unpickling will import.
        strict: Whether its receiver can do without worker processes.
    """

    packet: Packet
    tokens: frozenset[int]
    modules: tuple[str, ...]
    strict: bool


def pack_work(
    work: object, on_module: Callable[[str], None] = lambda _: None, room: float | None = None
) -> Shipment:
    """Given `room`, the bytes that a copy may take, it refuses what a copy would not serve for."""
    try:
        packer = _WorkPacker(on_module, room, ())
        packet = packer.pack(work)
        if owners := packer.overlapping_owners():  # Rare enough to be worth pickling again.
            packer = _WorkPacker(on_module, room, owners)
            packet = packer.pack(work)
        if room is not None:
            views.check_size(sum(map(len, [packet.pickled, *packet.blobs])), room)
    except MemoryError:
        raise
    except Exception as error:
        raise blame.unsendable(work, "the work", error) from error
    return Shipment(packet, frozenset(packer.introduced), tuple(packer.modules), room is not None)


class Arena:
    """A file in memory that the parent writes, and that workers map copy-on-write."""

    def __init__(self) -> None:
        self.descriptor = shared_files.new_file(0)
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def store(self, work: object, on_module: Callable[[str], None], strict: bool) -> Shipment:
        """Overwrites the last work, of which no process may still hold a view."""
        room = views.room_for_a_copy() + os.fstat(self.descriptor).st_size if strict else None
        shipment = pack_work(work, on_module, room)
        extents = []
        with open(self.descriptor, "wb", closefd=False) as file:
            file.seek(0)
            for chunk in (shipment.packet.pickled, *shipment.packet.blobs):
                offset = file.seek(shared_files.aligned(file.tell()))
                extents.append(Extent(offset, file.write(pickling.resolve(chunk, None))))
        return shipment._replace(packet=Packet(extents[0], extents[1:]))


class _WorkPacker(views.ViewPacker):
    """Also sends the program's globals that the work's code names, and lists the RNGs in it all."""

    def __init__(
        self,
        on_module: Callable[[str], None],
        room: float | None,
        as_wholes: Container[views.OwnerKey],
    ) -> None:
        super().__init__(room, as_wholes)
        self.modules: dict[str, None] = {}
        self._on_module = on_module
        self._rngs: list[object] = []
        self._rng_types = rngs.kinds()
        self._uncached = (*self._rng_types, io.IOBase, memoryview)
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
            self._rngs.append(value)
        if (reduction := super().reducer_override(value)) is not NotImplemented:
            return reduction
        if _forwards_attributes(kind):
            function, arguments, state, *items = value.__reduce_ex__(5)
            return function, arguments, state, *items, _set_attributes
        # Another instance of these might need special treatment, though this one did not.
        if not (hasattr(kind, "__array__") or issubclass(kind, self._uncached)):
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
                reduction = modules.find, (code.__module__, code.__qualname__)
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
            views.ViewPacker(self.room).pack(value)
        except views.Unfaithful as error:  # The value that the import gives it may be out of date.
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
