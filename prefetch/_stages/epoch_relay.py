"""Passes a pipeline's epoch on to a source's, sampler's or dataset's own `set_epoch`.

A program may call that method itself, and must then keep its orders. So a plain run, whose epoch
was only counted, leaves the object as it finds it. Where the object shows its epoch, a value that
we did not put there wins, and later passes of a `repeat` count on from it.
"""

import dataclasses
import weakref
from typing import Any, NamedTuple

from prefetch import _torch
from prefetch._core.cursor import Cursor, epoch_of, pop_mark
from prefetch._core.history import History, Mark
from prefetch._core.own_epoch import shown_epoch
from prefetch._runtime.epochs import Chain
from prefetch._runtime.scope import Scope
from prefetch._stages.origin import IN_MEMORY

_TOPIC = "e"


class _Rule(NamedTuple):
    """From pipeline epoch `first` on, the object is to be in that epoch plus `offset`."""

    offset: int
    first: int


@dataclasses.dataclass
class _Target:
    """What is known of one object."""

    identity: object
    seen: int = 0  # Its epoch when we last looked, or set it.
    driven_offset: int | None = None  # Set once we have moved it, until the user does.


class EpochRelay:
    """One for each source. It lasts over all its runs.

    Args:
        always: Whether to tell plain runs their epoch too.
    """

    def __init__(self, *, always: bool = False) -> None:
        self._always = always
        self._targets: dict[int, _Target] = {}
        self._rules: weakref.WeakKeyDictionary[History, list[_Rule]] = weakref.WeakKeyDictionary()

    def tell(
        self, scope: Scope, cursor: Cursor, *sources: object
    ) -> tuple[Cursor, tuple[Mark, ...]]:
        """Sets the epoch of a pass. Gives `cursor` less our mark, and the marks for its items."""
        objects = _with_set_epoch(sources)
        if not objects or scope.run.from_format_1:
            return cursor, ()
        history = scope.history(_TOPIC)
        cursor, mark = pop_mark(cursor, history)
        epoch = epoch_of(cursor)
        reached = history.reached
        if mark is None and reached is not None and epoch <= reached.epoch:
            mark = reached
        if mark is not None and len(mark.check) == len(objects):
            rules = [_Rule(*rule) for rule in mark.check]
        else:
            earlier = self._rules.get(history, [])
            rules = [
                self._rule(scope, i, each, epoch, earlier[i] if i < len(earlier) else None)
                for i, each in enumerate(objects)
            ]
        self._rules[history] = rules
        for i, (each, rule) in enumerate(zip(objects, rules)):
            self._apply(self._target(i, each), each, rule, epoch)
        return cursor, (Mark(history, epoch, 0, tuple(rules)),)

    def _target(self, i: int, thing: object) -> _Target:
        """A factory makes a new object for each pass, of which nothing is known."""
        if i not in self._targets or not _is(self._targets[i].identity, thing):
            self._targets[i] = _Target(_identity(thing))
        return self._targets[i]

    def _rule(
        self, scope: Scope, i: int, thing: object, epoch: int, in_this_run: _Rule | None
    ) -> _Rule:
        target = self._target(i, thing)
        own = shown_epoch(thing)
        if own is not None and own != target.seen:
            target.seen = own
            target.driven_offset = None
            return _Rule(own - epoch, epoch + 1)
        if in_this_run is not None:
            return in_this_run
        if scope.run.epoch_named or self._always:
            return _Rule(0, 0)
        if target.driven_offset is not None:
            return _Rule(target.driven_offset, 0)
        if own is None:
            return _Rule(0, epoch + 1)
        return _Rule(own - epoch, 0)

    def _apply(self, target: _Target, thing: Any, rule: _Rule, epoch: int) -> None:
        own = shown_epoch(thing)
        wanted = epoch + rule.offset
        if epoch < rule.first and own in (None, wanted):
            return
        thing.set_epoch(wanted)
        if own != wanted:
            target.driven_offset = rule.offset
        target.seen = wanted


def _with_set_epoch(sources: tuple[object, ...]) -> list[object]:
    found: dict[int, object] = {}
    for source in sources:
        # One of ours counts its own epochs.
        if type(source) not in IN_MEMORY and not isinstance(source, Chain):
            for part in (source, *_torch.parts_of(source)):
                if callable(getattr(part, "set_epoch", None)):
                    found[id(part)] = part
    return list(found.values())


def _identity(thing: object) -> object:
    try:
        return weakref.ref(thing)
    except TypeError:
        return id(thing)


def _is(identity: object, thing: object) -> bool:
    return identity() is thing if isinstance(identity, weakref.ref) else identity == id(thing)
