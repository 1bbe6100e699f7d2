"""Tells a program's own call of an object's `set_epoch` from whatever else changes the object."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from prefetch._interop.iterating import has_records, shown_epoch
from prefetch._runtime.scope import Scope

_MOST_WRAPPERS = 3
_PLAIN = (int, float, str, type(None))
_DATA = (float, str, list, tuple, np.ndarray, np.generic, np.random.Generator, random.Random)


class _Glance(NamedTuple):
    """An attribute, in a form that keeps nothing alive.

    Attributes:
        value: Itself if it is plain, or else its id.
        draws: The state of a random generator.
    """

    kind: type = type(None)
    value: object = None
    draws: object = None


_Appearance = dict[str, _Glance]
_UNSET = _Glance()


class EpochWatch:
    """One for each object. Of one that shows its epoch, it watches only that.

    Attributes:
        has_followed: Whether a pipeline has set the object's epoch.
        readers: The passes that are reading the object.
    """

    def __init__(self, thing: object) -> None:
        self.has_followed = False
        self.readers: set[Scope] = set()
        self._is_dataset = has_records(thing)
        self._set_by_call: set[str] = set()
        self._reseeded_by_call: set[str] = set()
        self._seen = _appearance(thing)
        if shown_epoch(thing) is not None:  # Any other than 0 is the program's.
            self._seen = {"": _Glance(int, 0)}

    def look(self, thing: object) -> None:
        self._seen = _appearance(thing)

    def follow(self, thing: Any, epoch: int) -> bool:
        """Sets its epoch, and learns which attributes that changes. False if it changes none."""
        before = _appearance(thing)
        self.has_followed = True
        thing.set_epoch(epoch)
        changes = list(_changes(before, _appearance(thing)))
        for name, old, new in changes:
            self._set_by_call.add(name)
            if old.value == new.value:
                self._reseeded_by_call.add(name)
        return bool(changes)

    def may_draw_meanwhile(self) -> bool:
        """Whether a pass that is still open could use up the draws of the next."""
        return bool(self.readers) and any(each.draws is not None for each in self._seen.values())

    def sees_a_call(self, thing: object) -> bool:
        """Whether `set_epoch` seems to have been called since the last look."""
        is_being_read = bool(self.readers)  # First, since a pass looks just before it leaves.
        changes = _changes(self._seen, _appearance(thing))
        return any(self._is_a_sign(*change, is_being_read) for change in changes)

    def _is_a_sign(self, name: str, old: _Glance, new: _Glance, is_being_read: bool) -> bool:
        if int in (old.kind, new.kind):
            return True
        if self.has_followed and name not in self._set_by_call:
            return False
        if self._is_dataset:  # The program may have read a record, and so opened a file or drawn.
            is_first_use = old == _UNSET and new.kind is not float
            return old.value != new.value and issubclass(new.kind, _DATA) and not is_first_use
        if old.value == new.value and self.has_followed:
            # A stream that is still held may have drawn.
            return name in self._reseeded_by_call and not is_being_read
        return True


def _changes(before: _Appearance, after: _Appearance) -> Iterator[tuple[str, _Glance, _Glance]]:
    for name in before.keys() | after.keys():
        old = before.get(name, _UNSET)
        new = after.get(name, _UNSET)
        if old != new:
            yield name, old, new


def _appearance(thing: object, levels: int = _MOST_WRAPPERS) -> _Appearance:
    own = shown_epoch(thing)
    if own is not None:
        return {"": _Glance(int, own)}
    seen = {}
    for name, value in getattr(thing, "__dict__", {}).copy().items():
        if levels and hasattr(type(value), "set_epoch"):  # A wrapper passes the call on.
            inner = _appearance(value, levels - 1)
            seen.update({f"{name}.{part}": glance for part, glance in inner.items()})
        else:
            seen[name] = _glance(value)
    return seen


def _glance(value: object) -> _Glance:
    kind = type(value)
    if kind in _PLAIN:
        return _Glance(kind, value)
    if type(value) is random.Random:
        return _Glance(kind, id(value), hash(value.getstate()))
    if isinstance(value, np.random.Generator):
        return _Glance(kind, id(value), repr(value.bit_generator.state))
    return _Glance(kind, id(value))
