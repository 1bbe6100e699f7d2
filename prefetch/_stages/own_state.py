"""Resumes a source through a state of its own, rather than by reading it again."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from prefetch._core.cursor import Cursor, Pairs, Snapshot, epoch_of, pop
from prefetch._core.history import Mark
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._stages import origin
from prefetch._stages.first_items import ITEMS_FINGERPRINTED, FirstItems

# Taking a state can cost more than many items do. So it is taken after this many items, or for a
# slow source after fewer, and a resume reads again those since.
_MOST_ITEMS_BETWEEN = 256
_FEWEST_ITEMS_BETWEEN = 8
_MOST_SECONDS_BETWEEN = 1.0

_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


class _Access(NamedTuple):
    take: Callable[[], object]
    restore: Callable[[Any], object]


def pairs(scope: Scope, cursor: Cursor, source: Any, marks: tuple[Mark, ...]) -> Pairs[Any]:
    """A cursor has the count of items, and the latest snapshot from no later than its own item."""
    epoch = epoch_of(cursor)
    first = FirstItems(scope, cursor)
    first.go_on_from_saved()
    cursor, snapshot = pop(first.cursor, None)
    _, done = pop(cursor, 0)
    items, access = _open(source, snapshot)
    taken_at = snapshot.items if snapshot else 0
    # A Hugging Face dataset would start every later run of this epoch from the state that it loads.
    must_unload = snapshot is not None and type(source).__module__.startswith("datasets.")
    try:
        origin.skip(scope, items, taken_at, done)
        taken_when = clock()
        for count, item in zip(itertools.count(done + 1), items):
            if count <= ITEMS_FINGERPRINTED:
                first.add(item)
            # Before the first item, some sources still give the state of their last pass.
            if count == 1 or _is_due(count - taken_at, taken_when):
                snapshot = _snapshot(scope, access, count)
                taken_at = count
                taken_when = clock()
            yield item, (epoch, count, snapshot, *first.marks, *marks)
    finally:
        if must_unload:
            access.restore({})


def _is_due(items: int, since: float) -> bool:
    if items >= _MOST_ITEMS_BETWEEN:
        return True
    return items >= _FEWEST_ITEMS_BETWEEN and clock() - since > _MOST_SECONDS_BETWEEN


def _open(source: Any, snapshot: Snapshot | None) -> tuple[Iterator[Any], _Access]:
    access = _access_to(source)
    items = None
    if access is None:
        items = iter(source)
        access = _access_to(items)
    if access is None:
        raise TypeError(
            f"own_state=True needs state_dict and load_state_dict, or get_state and set_state, on "
            f"the source or its iterator. {type(source).__name__} has neither."
        )
    if snapshot:
        access.restore(json.loads(snapshot.text))
    return iter(source) if items is None else items, access


def _access_to(thing: object) -> _Access | None:
    for take, restore in _METHODS:
        if hasattr(thing, take) and hasattr(thing, restore):
            return _Access(getattr(thing, take), getattr(thing, restore))
    return None


def _snapshot(scope: Scope, access: _Access, count: int) -> Snapshot | None:
    """A state that cannot be saved stops `state()`, but not a run that never asks for one."""
    state = access.take()
    fault = _not_json(state, "state")
    if fault:
        scope.run.obstacle = (
            f"JSON cannot hold the state of {scope.meter.name}, since {fault}. Leave own_state "
            "out, or wrap the source so that its state is plain data"
        )
        return None
    return Snapshot(count, json.dumps(state, default=lambda x: x.item(), separators=(",", ":")))


def _not_json(value: object, path: str) -> str:
    """What in `value` would not come back from JSON, or "" if all would."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                return f"{path} has the key {key!r}, which would come back as a string"
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, Mapping) else enumerate(value)
        faults = (_not_json(entry, f"{path}[{key!r}]") for key, entry in entries)
        return next(filter(None, faults), "")
    if value is None or isinstance(value, str | int | float | np.integer | np.floating | np.bool_):
        return ""
    return f"{path} is of type {type(value).__name__}"
