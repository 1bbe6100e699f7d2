"""Calls a user's collator without using up its draws, or changing its state or its examples."""

import collections
import contextlib
import copy
import functools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from prefetch._batch import clones, tree
from prefetch._batch.copies import copy_writable
from prefetch._batch.types import Batch, Collator

# Anything deeper or larger is shared: it is far likelier to be data than state.
_MOST_LEVELS = 8
_MOST_ENTRIES = 1000
_MOST_BYTES = 2**16


@contextlib.contextmanager
def stand_in(collate_fn: Collator, examples: list[Any]) -> Iterator[Collator]:
    """A copy of the collator, as it is now, that works on copies of any of `examples`."""
    kinds = kinds_to_clone(collate_fn, examples)
    with _copy_of(collate_fn, examples) as collate:
        yield lambda given: collate([clones.copy_example(example, kinds) for example in given])


def rehearse(collate_fn: Collator, examples: list[Any]) -> Batch:
    """What the collator would give if it were called now."""
    with stand_in(collate_fn, examples) as collate:
        return copy_writable(collate(examples))  # It may refill one buffer.


def kinds_to_clone(collate_fn: Collator, examples: list[Any]) -> set[type]:
    """The user's classes whose objects in `examples` the collator would change."""

    def collate_once(given: list[Any]) -> None:
        with _copy_of(collate_fn, examples) as collate:
            collate(given)

    return clones.kinds_changed_by(collate_once, examples)


@contextlib.contextmanager
def _copy_of(collate_fn: Collator, examples: list[Any]) -> Iterator[Collator]:
    copied = _Copier(shared=clones.ids_within(examples)).copy(collate_fn, _MOST_LEVELS)
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        torch = sys.modules.get("torch")
        if torch is not None:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield copied


class _Copier:
    """Unlike `deepcopy`, looks into functions, and shares what is large or cannot be copied.

    Args:
        shared: The ids of more objects to share, which the collator may know again in an example.
    """

    def __init__(self, shared: set[int]) -> None:
        self._shared = shared
        self._seen: dict[int, tuple[object, object]] = {}

    def copy(self, value: Any, levels: int) -> Any:
        if not levels or isinstance(value, int | float | str | bytes):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, value)  # A cycle leads back to the original.
            with contextlib.suppress(Exception):
                self._seen[id(value)] = (value, self._copy_unseen(value, levels - 1))
        return self._seen[id(value)][1]

    def _copy_unseen(self, value: Any, levels: int) -> Any:
        if _is_generator(value):
            return copy.deepcopy(value)
        if isinstance(value, np.ndarray):
            return value.copy() if value.nbytes <= _MOST_BYTES else value
        if hasattr(type(value), "__array__") or len(self._seen) > _MOST_ENTRIES:
            return value
        if isinstance(value, types.FunctionType):
            return self._copy_function(value, levels)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__, levels))
        if isinstance(value, functools.partial):
            function, args, keywords = self.copy((value.func, value.args, value.keywords), levels)
            return functools.partial(function, *args, **keywords)
        if isinstance(value, dict | list | tuple | set | collections.deque):
            return self._copy_container(value, levels) if len(value) <= _MOST_ENTRIES else value
        node = tree.split_object(value)
        if node is None or id(value) in self._shared:
            return value
        return node.make([self.copy(child, levels) for child in node.children])

    def _copy_container(self, value: Any, levels: int) -> Any:
        node = tree.split(value) if type(value) in (dict, list, tuple) else None
        if node is None:
            return copy.copy(value)
        return node.make([self.copy(child, levels) for child in node.children])

    def _copy_function(self, function: types.FunctionType, levels: int) -> types.FunctionType:
        scope = function.__globals__.copy()
        for name, value in scope.items():
            if _is_generator(value):  # The rest of a module is not the collator's own.
                scope[name] = self.copy(value, levels)
        cells = tuple(self._copy_cell(cell, levels) for cell in function.__closure__ or ())
        defaults = self.copy(function.__defaults__, levels)
        copied = types.FunctionType(function.__code__, scope, None, defaults, cells)
        copied.__kwdefaults__ = self.copy(function.__kwdefaults__, levels)
        vars(copied).update(vars(function))
        return copied

    def _copy_cell(self, cell: types.CellType, levels: int) -> types.CellType:
        try:
            return types.CellType(self.copy(cell.cell_contents, levels))
        except ValueError:  # Its variable has no value yet.
            return cell


def _is_generator(value: object) -> bool:
    torchs = getattr(sys.modules.get("torch"), "Generator", ())
    return isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, torchs))
