"""Passes a pipeline's epoch on to the `set_epoch` of a source, sampler or dataset.

`repeat`, an epoch that is named for this stream, and their resumes call it. An object that shows
an epoch which the program has set is left alone. `relay_epoch` overrides both.
"""

import dataclasses
from typing import Any

from prefetch._interop import pytorch
from prefetch._interop.iterating import IN_MEMORY, has_records
from prefetch._interop.set_epoch import shown_epoch, takes_epoch
from prefetch._runtime.epochs import BasePipeline
from prefetch._runtime.scope import Scope
from prefetch._runtime.sharing import ByIdentity
from prefetch._state.cursor import Cursor, epoch_of, pop_mark
from prefetch._state.history import Mark

# What a state keeps for one object: the epoch that it showed before it was opened, and the first
# epoch that the pipeline gives it, or None if the program sets its epoch.
_Saved = tuple[int | None, int | None]


@dataclasses.dataclass
class _Record:
    """What all pipelines know of one object.

    Attributes:
        told: The epoch that a pipeline gave the object when it was last opened, if any.
        told_ahead: Whether that epoch is yet to start, so that it needs no second call.
        shown: The object's `epoch` after that call. Any other value was set by the program.
        readers: For a dataset, the epoch of each scope that is reading it.
    """

    told: int | None = None
    told_ahead: bool = False
    shown: int | None = 0
    is_the_programs: bool = False
    readers: dict[Scope, int] = dataclasses.field(default_factory=dict)

    def set_epoch(self, thing: Any, epoch: int) -> None:
        thing.set_epoch(epoch)
        self.told = epoch
        self.shown = shown_epoch(thing)
        self.is_the_programs = False


_records: ByIdentity[_Record] = ByIdentity()


@dataclasses.dataclass(frozen=True)
class EpochRelay:
    """Calls `set_epoch` for one source stage. `always` is the user's `relay_epoch`."""

    always: bool | None

    def tell_now(self, epoch: int, *sources: object) -> None:
        """For the loader's own `set_epoch`, so that whoever calls last wins."""
        for thing in self._with_set_epoch(sources):
            record = _records.keep_with(thing, _Record())
            record.set_epoch(thing, epoch)
            record.told_ahead = True

    def tell(
        self, scope: Scope, cursor: Cursor, *sources: object
    ) -> tuple[Cursor, tuple[Mark, ...]]:
        """Sets the sources' epoch. Returns `cursor` without our mark, and marks for the items."""
        things = self._with_set_epoch(sources)
        if not things or scope.context.rules == 1:
            return cursor, ()
        history = scope.history("e")
        cursor, mark = pop_mark(cursor, history)
        epoch = epoch_of(cursor)
        # A replay from the start of an epoch has no mark, so the state's furthest one stands in.
        reached = history.reached
        if mark is None and reached and (epoch == reached.epoch or history.setting is None):
            mark = reached
        history.setting = epoch
        saved = dict(enumerate(mark.check if mark else ()))
        to_save = [self._tell(scope, thing, epoch, saved.get(i)) for i, thing in enumerate(things)]
        return cursor, (Mark(history, epoch, 0, tuple(to_save)),)

    def _tell(self, scope: Scope, thing: Any, epoch: int, saved: _Saved | None) -> _Saved:
        record = _records.keep_with(thing, _Record())
        shown = shown_epoch(thing)
        if self.always:
            saved = (None, 0)
        elif saved is None:
            # An input of `flat_map` is read in the epoch of its item.
            is_later_input = scope.place.nesting and (epoch or record.told)
            is_asked_for = scope.place.repeated or scope.context.position.named or is_later_input
            is_the_programs = record.is_the_programs or shown not in (None, record.shown)
            saved = (shown, None if is_the_programs else 0 if is_asked_for else epoch + 1)
        own_epoch, first_told = saved
        record.is_the_programs = first_told is None
        if first_told is not None and epoch >= first_told:
            if has_records(thing):
                _add_reader(scope, record.readers, epoch)
            if not (record.told_ahead and record.told == epoch and shown in (None, record.shown)):
                record.set_epoch(thing, epoch)
        else:
            record.told = None
            if own_epoch not in (None, shown):
                thing.set_epoch(own_epoch)
                record.shown = own_epoch
        record.told_ahead = False
        return saved

    def _with_set_epoch(self, sources: tuple[object, ...]) -> list[object]:
        found: dict[int, object] = {}
        for source in () if self.always is False else sources:
            # A pipeline counts its own epochs.
            if type(source) not in IN_MEMORY and not isinstance(source, BasePipeline | type):
                parts = filter(takes_epoch, (source, *pytorch.parts_of(source)))
                found.update((id(part), part) for part in parts)
        return list(found.values())


def told_epoch(thing: object) -> int | None:
    """The epoch that a pipeline gave `thing` when it was last opened, if any."""
    record = _records.get(thing)
    return None if record is None else record.told


def _add_reader(scope: Scope, readers: dict[Scope, int], epoch: int) -> None:
    """Unlike a sampler, a dataset may look at its epoch for every record."""
    for other, other_epoch in readers.copy().items():
        if other_epoch != epoch and not other.cancelled:
            raise RuntimeError(
                f"This dataset is still being read in epoch {other_epoch}, and set_epoch({epoch}) "
                "would change the rest of those examples. Close the other stream first, give each "
                "its own dataset object, or pass relay_epoch=False."
            )
    readers[scope] = epoch
    scope.on_close(lambda: readers.__delitem__(scope))
