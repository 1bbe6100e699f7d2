"""`flat_map` and `interleave`: stages that open an input for each item, and read those in turn."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, resumable
from prefetch._stages.holding import Held, ReplayWindow
from prefetch._stages.inputs import InputPosition, Items, Opening, read_input
from prefetch._stages.skipping import BadRecord, ErrorBudget, keep_only_if_skipping
from prefetch._state.cursor import Cursor, Pairs, Revision, epoch_of, expanded
from prefetch._workers.input_readers import BufferedInput, InputReaders

_SKIPS = "s"
# A later stage may hold a cursor for each item. With more inputs than this, they share parts.
_MOST_COPIED = 16

Input = Items | BufferedInput[tuple[Any, InputPosition]]


class Turns(NamedTuple):
    """`cycle` inputs are open, and each gives `block` items in its turn."""

    cycle: int
    block: int


def interleave(
    upstream: Stage[Any],
    open_fn: Callable[[Any], Any],
    turns: Turns,
    *,
    name: str,
    workers: int,
    max_errors: int = 0,
    gives_fresh_items: bool = False,
) -> Stage[Any]:
    """`gives_fresh_items` is for an `open_fn` of ours, whose items need no snapshot."""
    overlaps = workers > 0 or turns.cycle > 1

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        # After `for_host`, the input at one index is another on each host.
        nesting = (*scope.place.nesting, *upstream.output.host_key)
        held = (scope.place.held or overlaps) and not (scope.place.promised or gives_fresh_items)
        scope.place = dataclasses.replace(scope.place, nesting=nesting, held=held)
        return _Cycle(scope, cursor, open_fn, turns, max_errors).items()

    description = f"interleave(cycle={turns.cycle}, block={turns.block})"
    return upstream.then(
        name,
        run,
        order=resumable(description, replays=True),
        execution=Execution(
            workers, workers, workers_option="workers", only_threads=True, holds=overlaps
        ),
        output=dataclasses.replace(upstream.output.remade(), batch_axis=0),
    )


class _Cycle:
    """One pass. A state has the place in each open input, and a resume opens only those."""

    def __init__(
        self,
        scope: Scope,
        cursor: Cursor,
        open_fn: Callable[[Any], Any],
        turns: Turns,
        max_errors: int,
    ) -> None:
        cursor, self._skips = scope.log(cursor, _SKIPS)
        keep_only_if_skipping(self._skips, max_errors)
        self._scope = scope
        self._turns = turns
        self._budget = ErrorBudget(scope, self._skips, max_errors)
        self._window: ReplayWindow[Input | None] = ReplayWindow(scope, cursor)
        self._steps = self._skips.first
        turn, taken, places = self._window.stage_state or (0, 0, ())
        self._turn: int = turn
        self._taken: int = taken  # In this turn.
        self._places: list[InputPosition | None] = list(expanded(places))
        self._slots: list[Held[Any] | None] = [None] * len(self._places)
        self._oldest: Held[Any] | None = None
        self._base: tuple[InputPosition | None, ...] = ()
        self._changes: list[tuple[int, InputPosition | None]] = []
        self._window.pairs = _opened(scope, open_fn, self._window, tuple(self._places))

    def items(self) -> Pairs[Any]:
        try:
            for segment in self._window.segments():
                self._fill(segment)
                yield from self._in_turns(segment)
                self._turn = self._taken = 0
                self._places = []
                self._slots = []
        finally:
            with contextlib.ExitStack() as closers:
                for held in filter(None, self._slots):
                    closers.callback(held[2].close)

    def _fill(self, segment: Iterator[Held[Any]]) -> None:
        if self._places:
            slot_of = {place[0]: slot for slot, place in enumerate(self._places) if place}
            for held in itertools.islice(segment, self._window.read_at_save - self._window.read):
                if held[0] in slot_of:
                    self._slots[slot_of[held[0]]] = held
        else:
            for held in itertools.islice(segment, self._turns.cycle):
                self._slots.append(held)
                self._places.append((held[0], 0))
        self._find_oldest()

    def _in_turns(self, segment: Iterator[Held[Any]]) -> Pairs[Any]:
        places = self._places
        block = self._turns.block
        is_long = len(places) > _MOST_COPIED
        self._base = ()
        while self._oldest is not None:
            if self._taken == block:
                self._move_on()
            held = self._slots[self._turn]
            pair = None if held is None else self._next_from(held[2])
            if pair is None:
                if held is not None:
                    self._scope.check()
                    self._replace(next(segment, None))
                self._move_on()
                continue
            item, places[self._turn] = pair
            self._taken += 1
            positions = self._revision() if is_long else tuple(places)
            cursor = self._window.cursor(self._oldest, (self._turn, self._taken, positions))
            if self._skips.kept:
                cursor = self._skips.marked(cursor, self._steps)
            yield item, cursor

    def _revision(self) -> Revision:
        """The positions now, just after that of the input in turn has changed."""
        if len(self._changes) >= len(self._base):
            self._base = tuple(self._places)
            self._changes = []
        self._changes.append((self._turn, self._places[self._turn]))
        return Revision(self._base, self._changes, len(self._changes))

    def _next_from(self, items: Input) -> tuple[Any, InputPosition] | None:
        """None once the input is over, and closed. After an error, the rest of it is skipped."""
        step = self._steps
        self._steps += 1
        while step not in self._skips.recalled:
            try:
                pair = next(items)
            except StopIteration:
                break
            except Exception as error:
                self._budget.spend(error, step)
                break
            if type(pair[0]) is not BadRecord:
                return pair
            self._budget.spend_on_record(pair[0], step)
        items.close()
        return None

    def _replace(self, held: Held[Any] | None) -> None:
        self._slots[self._turn] = held
        self._places[self._turn] = None if held is None else (held[0], 0)
        if self._base:
            self._changes.append((self._turn, self._places[self._turn]))
        self._find_oldest()

    def _move_on(self) -> None:
        self._turn = (self._turn + 1) % len(self._slots)
        self._taken = 0

    def _find_oldest(self) -> None:
        self._oldest = min(filter(None, self._slots), key=lambda held: held[0], default=None)


def _opened(
    scope: Scope,
    open_fn: Callable[[Any], Any],
    window: ReplayWindow[Any],
    open_at_save: tuple[InputPosition | None, ...],
) -> Pairs[Input | None]:
    """An input for each item, or None for one that had been read to its end before the save."""
    places = {place[0]: place for place in open_at_save if place}
    readers: InputReaders[tuple[Any, InputPosition]] | None = None
    if scope.meter.workers:
        readers = InputReaders(scope, open_fn)

    def inputs(
        numbered: Iterator[tuple[int, tuple[Any, Cursor]]], first_new: int, first_epoch: int
    ) -> Pairs[Input | None]:
        for index, (item, after) in numbered:
            if index < first_new and index not in places:
                yield None, after
                continue
            opening = Opening(item, places.get(index, (index, 0)), first_epoch, epoch_of(after))
            items = read_input(scope, open_fn, opening)
            yield items if readers is None else readers.add(items), after

    pairs = inputs(enumerate(window.pairs, window.read), window.read_at_save, window.epoch)
    if readers is None:
        return pairs
    ahead: Channel[Input | None] = Channel(scope, scope.meter.workers)
    scope.on_close(ahead.close)
    return ahead.feed(pairs)
