"""Passes a pipeline's epoch on to a source's, sampler's or dataset's own `set_epoch`.

By default that is only for `repeat`, a named epoch and a resume, and an object is left alone once
its epoch is seen to change by another hand. `relay_epoch` settles it either way.
"""

import dataclasses
import operator
import warnings
import weakref
from functools import partial
from typing import Any, NamedTuple

from absl import logging

from prefetch._interop import pytorch
from prefetch._interop.iterating import IN_MEMORY, has_records, shown_epoch, takes_epoch
from prefetch._runtime import sharing
from prefetch._runtime.epochs import Chain
from prefetch._runtime.scope import Scope
from prefetch._stages.epoch_watch import EpochWatch
from prefetch._state.cursor import Cursor, epoch_of, pop_mark
from prefetch._state.history import History, Mark

_TOPIC = "e"


class _Rule(NamedTuple):
    """Which epoch an object is in, during one run.

    Attributes:
        own: Its epoch while it is left alone, if it shows that.
        follows_from: The epoch from which it follows the pipeline, or None if it never does.
    """

    own: int | None
    follows_from: int | None


@dataclasses.dataclass
class _Record:
    """What is known of one object.

    Attributes:
        told_ahead: An epoch that it has been given before its pass, and need not be given again.
        readers: For a dataset, the epoch of each pass that is reading it.
    """

    watch: EpochWatch
    is_the_programs: bool = False
    told: int | None = None
    told_ahead: int | None = None
    readers: dict[Scope, int] = dataclasses.field(default_factory=dict)

    def follow(self, thing: object, epoch: int) -> bool:
        self.told = epoch
        return self.watch.follow(thing, epoch)


# Several pipelines may be made over one object.
_records: sharing.ByIdentity[_Record] = sharing.ByIdentity()


class EpochRelay:
    """One for each source stage.

    Args:
        always: The user's `relay_epoch`.
    """

    def __init__(self, always: bool | None, *sources: object) -> None:
        self._always = always
        self._rules: weakref.WeakKeyDictionary[History, list[_Rule]] = weakref.WeakKeyDictionary()
        for thing in _with_set_epoch(sources):
            _record_of(thing)

    def tell_now(self, epoch: int, *sources: object) -> None:
        """For the loader's own `set_epoch`, so that whoever calls last wins."""
        if self._always is False:
            return
        for thing in _with_set_epoch(sources):
            record = _record_of(thing)
            sharing.wait_until_left(record.watch.readers)
            was_just_set = record.watch.sees_a_call(thing)
            has_changed = record.follow(thing, epoch)
            record.watch.look(thing)
            record.is_the_programs = False
            record.told_ahead = None if record.watch.may_draw_meanwhile() else epoch
            if was_just_set and has_changed and not self._always:
                warnings.warn(
                    f"loader.set_epoch({epoch}) replaces the epoch that the program has set on its "
                    f"{type(thing).__name__}. To keep that, set it after the loader's, or pass "
                    "relay_epoch=False. To replace it, pass relay_epoch=True.",
                    RuntimeWarning,
                    stacklevel=3,
                )

    def tell(
        self, scope: Scope, cursor: Cursor, *sources: object
    ) -> tuple[Cursor, tuple[Mark, ...]]:
        """Sets the epoch of a pass. Gives `cursor` less our mark, and the marks for its items."""
        things = _with_set_epoch(sources)
        if not things or scope.run.rules == 1 or self._always is False:
            return cursor, ()
        history = scope.history(_TOPIC)
        cursor, mark = pop_mark(cursor, history)
        epoch = epoch_of(cursor)
        earlier = self._rules.get(history, [])
        reached = history.reached
        if mark is None and reached is not None and (epoch == reached.epoch or not earlier):
            mark = reached
        rules = []
        for i, thing in enumerate(things):
            record = _record_of(thing)
            if self._always:
                record.is_the_programs = False
                record.follow(thing, epoch)
                rules.append(_Rule(None, 0))
            elif mark is not None and i < len(mark.check):
                rules.append(_restore(thing, _Rule(*mark.check[i]), epoch))
            else:
                rules.append(_advance(scope, thing, earlier[i] if earlier[i:] else None, epoch))
            record.told_ahead = None
            record.watch.look(thing)
            if has_records(thing):
                _warn_of_other_readers(scope, thing)
            look_when_read(scope, thing)
        self._rules[history] = rules
        return cursor, (Mark(history, epoch, 0, tuple(rules)),)


def look_when_read(scope: Scope, thing: object) -> None:
    """For a stage that reads `thing`, whose attributes may change meanwhile by no one's call."""
    record = _records.get(thing)
    if record is not None and shown_epoch(thing) is None:
        record.watch.readers.add(scope)
        scope.on_close(partial(record.watch.readers.discard, scope))
        scope.on_close(partial(record.watch.look, thing))


def told_epoch(thing: object) -> int | None:
    """The last epoch that a pipeline had `thing` follow, unless the program has taken it over."""
    record = _records.get(thing)
    return None if record is None or record.is_the_programs else record.told


def _restore(thing: Any, saved: _Rule, epoch: int) -> _Rule:
    record = _record_of(thing)
    record.is_the_programs = saved.follows_from is None
    if saved.follows_from is not None and epoch >= saved.follows_from:
        record.follow(thing, epoch)
    elif saved.own not in (None, shown_epoch(thing)):
        thing.set_epoch(saved.own)
    return saved


def _advance(scope: Scope, thing: Any, in_this_run: _Rule | None, epoch: int) -> _Rule:
    record = _record_of(thing)
    own = shown_epoch(thing)
    if record.watch.sees_a_call(thing):
        record.is_the_programs = True
    if record.is_the_programs:
        if in_this_run is not None and own == in_this_run.own:
            logging.log_first_n(
                logging.WARNING,
                f"prefetch: {scope.meter.name} stays in one epoch, since the program seems to "
                "call its set_epoch. For a new order in each pass, pass relay_epoch=True.",
                1,
            )
        return _Rule(own, None)
    is_a_later_input = bool(scope.place.nesting) and epoch > 0
    is_asked_for = scope.run.epoch_named or is_a_later_input or record.watch.has_followed
    rule = in_this_run or _Rule(own, 0 if is_asked_for else epoch + 1)
    if record.told_ahead == epoch:
        return rule
    if rule.follows_from is None or epoch >= rule.follows_from:
        record.follow(thing, epoch)
    elif own == epoch and scope.place.repeated:  # Some objects need the call before any read.
        thing.set_epoch(epoch)
    elif own == epoch:
        scope.run.hint = (
            f"A plain loop does not call {type(thing).__name__}.set_epoch. If that must come "
            "before the first read, call it, or pass relay_epoch=True."
        )
    return rule


def _warn_of_other_readers(scope: Scope, dataset: object) -> None:
    """Unlike a sampler, a dataset may look at its epoch for every record."""
    readers = _record_of(dataset).readers
    epoch = told_epoch(dataset)
    if epoch is None:
        return
    if any(at != epoch and not other.cancelled for other, at in readers.copy().items()):
        scope.run.warn_once(
            "two epochs",
            f"{scope.meter.name} calls set_epoch({epoch}) on a dataset that another pass has "
            "begun to read in another epoch. The rest of that pass is then of this epoch too. "
            "Close that stream first, or give each its own dataset object.",
        )
    readers[scope] = epoch
    scope.on_close(partial(operator.delitem, readers, scope))


def _record_of(thing: object) -> _Record:
    record = _records.get(thing)
    if record is None:
        record = _records.setdefault(thing, _Record(EpochWatch(thing)))
        _records.keep_with(thing, record)
    return record


def _with_set_epoch(sources: tuple[object, ...]) -> list[object]:
    found: dict[int, object] = {}
    for source in sources:
        # One of ours counts its own epochs.
        if type(source) not in IN_MEMORY and not isinstance(source, Chain | type):
            for part in (source, *pytorch.parts_of(source)):
                if takes_epoch(part):
                    found[id(part)] = part
    return list(found.values())
