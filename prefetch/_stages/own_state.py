"""Resumes a source through a state of its own, rather than by reading it again."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from absl import logging

from prefetch._interop import pytorch
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._runtime.sharing import ByIdentity
from prefetch._stages import sources
from prefetch._stages.replay_checks import ITEMS_FINGERPRINTED, FirstItems
from prefetch._state.cursor import Cursor, Pairs, Snapshot, epoch_of, pop
from prefetch._state.document import json_fault, json_text
from prefetch._state.history import Mark

# Taking a state can cost more than many items do. So it is taken after this many items, or for a
# slow source after fewer, and a resume reads again those since.
_MOST_ITEMS_BETWEEN = 256
_FEWEST_ITEMS_BETWEEN = 8
_MOST_SECONDS_BETWEEN = 1.0

_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


class _Access(NamedTuple):
    take: Callable[[], object]
    restore: Callable[[Any], object]
    holder: object  # The source, or one pass's iterator.


class _Reading:
    """Stands for one pass."""


# A source's state follows its newest iterator. This has the pass that made it.
_newest: ByIdentity[_Reading] = ByIdentity()


def read_by_own_state(
    scope: Scope, cursor: Cursor, source: Any, marks: tuple[Mark, ...]
) -> Pairs[Any]:
    """A cursor has the count of items, and the latest snapshot from no later than its own item."""
    epoch = epoch_of(cursor)
    first = FirstItems(scope, cursor)
    first.go_on_from_saved()
    cursor, snapshot = pop(first.cursor, None)
    _, done = pop(cursor, 0)
    if pytorch.has_unsaved_draws(source):
        scope.run.obstacle = sources.why_unresumable(source)
    source = _apart_from_other_readers(source)
    this_pass = _Reading()
    _newest.set(source, this_pass)
    items, access = _open(source, snapshot)

    def is_superseded() -> bool:
        return access.holder is source and _newest.get(source) is not this_pass

    snapshots = _Snapshots(scope, snapshot, access, is_superseded)
    sources.skip(scope, items, snapshot.items if snapshot else 0, done)
    for count, item in zip(itertools.count(done + 1), items):
        if count <= ITEMS_FINGERPRINTED:
            first.add(item)
        yield item, (epoch, count, snapshots.latest_after(count), *first.marks, *marks)


def _open(source: Any, snapshot: Snapshot | None) -> tuple[Iterator[Any], _Access]:
    items: Iterator[Any] | None = None
    access = _access_to(source)
    if access is None:
        items = iter(source)
        access = _access_to(items)
    if access is None:
        raise TypeError(
            "own_state=True needs state_dict and load_state_dict, or get_state and set_state, "
            f"on the source or its iterator. {type(source).__name__} has neither."
        )
    if snapshot:
        access.restore(json.loads(snapshot.text))
    if items is None:
        items = iter(source)
    return items, access


class _Snapshots:
    """Those of one pass. A state that may be another reader's is passed over for an older one."""

    def __init__(
        self,
        scope: Scope,
        latest: Snapshot | None,
        access: _Access,
        is_superseded: Callable[[], bool],
    ) -> None:
        self._scope = scope
        self._latest = latest
        self._access = access
        self._is_superseded = is_superseded
        self._tried_at = latest.items if latest else 0
        self._tried_when = clock()
        self._one_item_ago: str | None = None

    def latest_after(self, count: int) -> Snapshot | None:
        """To be called after each item."""
        # Before the first item, some sources still give the state of their last pass.
        if count == 1 or self._one_item_ago is not None:
            self._try(count)
        elif self._is_due(count + 1 - self._tried_at):
            self._one_item_ago = _state_text(self._scope, self._access)
        return self._latest

    def _is_due(self, items: int) -> bool:
        if items >= _MOST_ITEMS_BETWEEN:
            return True
        return items >= _FEWEST_ITEMS_BETWEEN and clock() - self._tried_when > _MOST_SECONDS_BETWEEN

    def _try(self, count: int) -> None:
        text = _state_text(self._scope, self._access)
        has_moved = text != self._one_item_ago
        if has_moved and not self._is_superseded():
            self._latest = Snapshot(count, text) if text else None
        elif text:
            logging.log_first_n(
                logging.WARNING,
                f"prefetch: the state of {self._scope.meter.name} has stopped following this "
                "pass, so a resume will read more of it again. Give each reader its own source.",
                1,
            )
        self._one_item_ago = None
        self._tried_at = count
        self._tried_when = clock()


def _apart_from_other_readers(source: Any) -> Any:
    """All the iterators of a Hugging Face dataset write to one state, and start from the last that
    was loaded. So a pass has its own copy of that library's objects, and shares the user's."""
    if type(source) is list:
        return [_apart_from_other_readers(each) for each in source]
    if all(kind.__module__ != "datasets.iterable_dataset" for kind in type(source).__mro__):
        return source
    copied = object.__new__(type(source))  # `copy.copy` would share its very attributes.
    for name, value in vars(source).copy().items():
        vars(copied)[name] = _apart_from_other_readers(value)
    return copied


def _access_to(thing: object) -> _Access | None:
    for take, restore in _METHODS:
        if hasattr(thing, take) and hasattr(thing, restore):
            return _Access(getattr(thing, take), getattr(thing, restore), thing)
    return None


def _state_text(scope: Scope, access: _Access) -> str:
    """A state that cannot be saved stops `state()`, but not a run that never asks for one."""
    state = access.take()
    fault = json_fault(state)
    if fault:
        scope.run.obstacle = (
            f"JSON cannot hold the state of {scope.meter.name}, since {fault}. Leave own_state "
            "out, or wrap the source so that its state is plain data"
        )
        return ""
    return json_text(state)
