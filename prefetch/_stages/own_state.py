"""Resumes a source through a state of its own, rather than by reading it again."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope
from prefetch._runtime.sharing import ByIdentity
from prefetch._stages import generators
from prefetch._stages.holding import owned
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
# Not None, which would enter the cursor's digest: that must depend on the position alone.
_NO_SNAPSHOT = Snapshot(0, "")


# A source's state follows its newest iterator. This maps it to that iterator's scope.
_newest: ByIdentity[Scope] = ByIdentity()


def read_by_own_state(
    scope: Scope, cursor: Cursor, source: Any, marks: tuple[Mark, ...]
) -> Pairs[Any]:
    """A cursor has the count of items, and the latest snapshot from before its own item.

    So no snapshot is of the source's end, from which some sources start another epoch.
    """
    epoch = epoch_of(cursor)
    first = FirstItems(scope, cursor)
    cursor, snapshot = pop(first.cursor, None)
    _, done = pop(cursor, 0)
    is_exact = not _has_shuffle_buffer(getattr(source, "dataset", source))
    snapshot = snapshot if snapshot and is_exact else _NO_SNAPSHOT
    source = _apart_from_other_readers(source)
    _newest.set(source, scope)
    items, get_state = _open(source, snapshot)
    first_checked = done + 1 if snapshot.text else 1
    if snapshot.text:
        first.go_on_from_saved()
    count = taken_at = snapshot.items
    taken_when = clock()
    one_item_ago = None
    for count, item in enumerate(owned(scope, items), count + 1):  # noqa: B020
        if first_checked <= count <= ITEMS_FINGERPRINTED:
            first.add(item)
        if count <= done:
            scope.check()
            continue
        after = (epoch, count, snapshot, *first.marks, *marks)
        # Before the first item, some sources still give the state of their last epoch.
        if is_exact and (count == 1 or one_item_ago is not None):
            text = _state_text(scope, get_state())
            # A state that stands still, or follows a newer iterator, is another reader's.
            is_superseded = _methods_of(source) and _newest.get(source) is not scope
            if text != one_item_ago and not is_superseded:
                snapshot = Snapshot(count, text) if text else _NO_SNAPSHOT
            one_item_ago, taken_at, taken_when = None, count, clock()
        elif is_exact and _is_due(count + 1 - taken_at, taken_when):
            one_item_ago = _state_text(scope, get_state())
        yield item, after
    if count < done:
        raise generators.ends_early(done, count)


def _is_due(items: int, since: float) -> bool:
    if items >= _MOST_ITEMS_BETWEEN:
        return True
    return items >= _FEWEST_ITEMS_BETWEEN and clock() - since > _MOST_SECONDS_BETWEEN


def _open(source: Any, snapshot: Snapshot) -> tuple[Iterator[Any], Callable[[], object]]:
    """The items after `snapshot`, and the method that gives their state."""
    holder = source if _methods_of(source) else iter(source)
    if not _methods_of(holder):
        raise TypeError(
            "own_state=True needs state_dict and load_state_dict, or get_state and set_state, "
            f"on the source or its iterator. {type(source).__name__} has neither."
        )
    get_state, set_state = _methods_of(holder)
    if snapshot.text:
        set_state(json.loads(snapshot.text))
    return iter(source) if holder is source else holder, get_state


def _methods_of(thing: object) -> list[Any]:
    found = ([getattr(thing, name, None) for name in names] for names in _METHODS)
    return next(filter(all, found), [])


def _is_hugging_faces(thing: object) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(thing).__mro__)


def _has_shuffle_buffer(thing: Any) -> bool:
    """Hugging Face's state leaves out the examples in that buffer, so it cannot be used."""
    if type(thing).__name__ == "BufferShuffledExamplesIterable":
        return True
    if _is_hugging_faces(thing):
        thing = list(vars(thing).values())
    return type(thing) is list and any(map(_has_shuffle_buffer, thing))


def _apart_from_other_readers(source: Any) -> Any:
    """All the iterators of a Hugging Face dataset write to one state, and start from the last that
    was loaded. So each epoch gets a copy of that library's objects, and shares the user's."""
    if type(source) is list:
        return [_apart_from_other_readers(each) for each in source]
    if not _is_hugging_faces(source):
        return source
    copied = object.__new__(type(source))  # `copy.copy` would share its very attributes.
    for name, value in vars(source).copy().items():
        vars(copied)[name] = _apart_from_other_readers(value)
    return copied


def _state_text(scope: Scope, state: object) -> str:
    """A state that cannot be saved stops `state()`, but not a stream that never asks for one."""
    if fault := json_fault(state):
        scope.context.obstacle = (
            f"JSON cannot hold the state of {scope.meter.name}, since {fault}. Leave own_state "
            "out, or wrap the source so that its state is plain data"
        )
        return ""
    return json_text(state)
