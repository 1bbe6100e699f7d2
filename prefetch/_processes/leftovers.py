"""Frees a copy of the work that a reference cycle keeps, with its caches and its open files.

Python's own collection may be many epochs away, since it counts objects and not bytes. But one
takes a tenth of a second beside torch, so it is only asked for when something is seen to be left.
"""

import collections
import contextlib
import enum
import gc
import itertools
import logging
import types
import weakref
from collections.abc import Iterator

from prefetch._processes.seeds import Generators

_MOST_PARTS = 2000
_MOST_CHILDREN = 100
_NOT_COPIED = (
    type,
    types.ModuleType,
    types.BuiltinFunctionType,
    enum.Enum,
    logging.Logger,
    Generators,
)

Objects = weakref.WeakValueDictionary[int, object]


class Leftovers:
    """Call `watch`, drop the copy, and call `collect`."""

    def __init__(self) -> None:
        self._watched = Objects()
        self._lasting = Objects()  # What has outlived a collection: a module holds it, say.

    def watch(self, copy: object) -> None:
        for part in itertools.islice(_parts(copy), _MOST_PARTS):
            if id(part) not in self._lasting and type(part) is not types.FunctionType:
                with contextlib.suppress(TypeError):  # A list, say, has no weak references.
                    self._watched[id(part)] = part

    def collect(self) -> None:
        if self._watched:
            gc.collect()
            self._lasting.update(self._watched)
            self._watched.clear()


def _parts(whole: object) -> Iterator[object]:
    """It and what it holds, nearest first. The cycle may be in a dataset within a dataset."""
    seen = {id(whole)}
    waiting = collections.deque([whole])
    while waiting:
        part = waiting.popleft()
        yield part
        for child in _children(part)[:_MOST_CHILDREN]:
            is_copied = gc.is_tracked(child) and not issubclass(type(child), _NOT_COPIED)
            if is_copied and id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)


def _children(part: object) -> list[object]:
    if type(part) is types.FunctionType:  # Its globals would lead to everything.
        return list(part.__closure__ or ())
    return gc.get_referents(part)
