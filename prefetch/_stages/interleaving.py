"""`flat_map` and `interleave`: stages that open an input for each item, and read those in turn."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

from prefetch._batch.ownership import snapshot
from prefetch._errors import ResumeError, add_note, short_repr
from prefetch._interop import iterating
from prefetch._interop.set_epoch import shown_epoch, takes_epoch
from prefetch._runtime.channel import Channel
from prefetch._runtime.epochs import BasePipeline, stage_of
from prefetch._runtime.meter import Opened
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, StreamLayout
from prefetch._runtime.traits import Execution, resumable
from prefetch._stages import generators, maps
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._stages.holding import Held, ReplayWindow, owned
from prefetch._stages.replay_checks import first_items_differ
from prefetch._stages.skipping import BadRecord, ErrorBudget
from prefetch._stages.sources import SourceOptions, source
from prefetch._state.cursor import Cursor, Pairs, SharedTuple, epoch_of, start_of
from prefetch._state.default_seeds import FunctionCall
from prefetch._state.fingerprint import fingerprint
from prefetch._workers.input_readers import BufferedInput, InputReaders

_SKIPS = "s"


# An input's index and how many items it has given. An iterable adds a fingerprint of its first
# item. A pipeline adds a checksum of its stages, and its own cursor.
InputPosition = tuple[Any, ...]
Items = Generator[tuple[Any, InputPosition], None, None]
Input = Items | BufferedInput[tuple[Any, InputPosition]]

_END = object()


class Options(NamedTuple):
    """`cycle` inputs are open, and each gives `block` items in its turn.

    Attributes:
        gives_fresh_items: Whether `open_fn` is the library's, so that items need no snapshot.
    """

    name: str
    max_errors: int
    workers: int = 0
    cycle: int = 1
    block: int = 1
    gives_fresh_items: bool = False


def flat_map(upstream: Stage[Any], fn: Callable[[Any], Any], given: maps.MapOptions) -> Stage[Any]:
    name, pool, max_errors = given
    if not (pool.processes or pool.is_auto):
        return interleave(upstream, fn, Options(name, max_errors, pool.count))
    options = Options(f"items of {name}", max_errors, gives_fresh_items=True)
    return interleave(maps.listed(upstream, fn, given), iter, options)


def interleave(upstream: Stage[Any], open_fn: Callable[[Any], Any], options: Options) -> Stage[Any]:
    name, _, workers, cycle, block, gives_fresh_items = options
    overlaps = workers > 0 or cycle > 1

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        # After `for_host`, the input at one index is another on each host.
        nesting = (*scope.place.nesting, *upstream.output.host_key)
        held = (scope.place.held or overlaps) and not (scope.place.promised or gives_fresh_items)
        scope.place = scope.place._replace(nesting=nesting, held=held)
        return _Cycle(scope, cursor, open_fn, options).items()

    order = resumable(f"interleave(cycle={cycle}, block={block})", replays=True)
    execution = Execution(workers, workers, "workers", only_threads=True, holds=overlaps)
    output = upstream.output.remade()._replace(batch_axis=0)
    return upstream.then(name, run, order=order, execution=execution, output=output)


class _Cycle:
    """One epoch. A state has the position in each open input, and a resume opens only those."""

    def __init__(
        self, scope: Scope, cursor: Cursor, open_fn: Callable[[Any], Any], options: Options
    ) -> None:
        self._budget = ErrorBudget(scope, cursor, options.max_errors, _SKIPS)
        self._skips = self._budget.log
        self._scope = scope
        self._options = options
        self._window: ReplayWindow[Input | None] = ReplayWindow(scope, self._budget.cursor)
        self._steps = self._skips.first
        turn, taken, places = self._window.stage_state or (0, 0, ())
        self._turn: int = turn
        self._taken: int = taken  # In this turn.
        self._places = SharedTuple(places)
        self._slots: list[Held[Any] | None] = [None] * len(self._places.entries)
        self._oldest: Held[Any] | None = None
        self._window.pairs = _opened(scope, open_fn, self._window, self._places.entries)

    def items(self) -> Pairs[Any]:
        try:
            for segment in self._window.segments():
                self._fill(segment)
                yield from self._in_turns(segment)
                self._turn = self._taken = 0
                self._slots = []
        finally:
            with contextlib.ExitStack() as closers:
                for held in filter(None, self._slots):
                    closers.callback(held[2].close)

    def _fill(self, segment: Iterator[Held[Any]]) -> None:
        if self._slots:
            slot_of = {place[0]: slot for slot, place in enumerate(self._places.entries) if place}
            for held in itertools.islice(segment, self._window.read_at_save - self._window.read):
                if held[0] in slot_of:
                    self._slots[slot_of[held[0]]] = held
        else:
            for held in itertools.islice(segment, self._options.cycle):
                self._slots.append(held)  # At once, so that it is closed if the next one fails.
            self._places = SharedTuple(held and (held[0], 0) for held in self._slots)
        self._find_oldest()

    def _in_turns(self, segment: Iterator[Held[Any]]) -> Pairs[Any]:
        block = self._options.block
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
            self._taken += 1
            positions = self._places.with_entry(self._turn, pair[1])
            cursor = self._window.cursor(self._oldest, (self._turn, self._taken, positions))
            if self._skips.kept:
                cursor = self._skips.marked(cursor, self._steps)
            yield pair[0], cursor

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
        self._places.with_entry(self._turn, held and (held[0], 0))
        self._find_oldest()

    def _move_on(self) -> None:
        self._turn = (self._turn + 1) % len(self._slots)
        self._taken = 0

    def _find_oldest(self) -> None:
        self._oldest = min(filter(None, self._slots), default=None)  # By index, which is unique.


def _opened(
    scope: Scope,
    open_fn: Callable[[Any], Any],
    window: ReplayWindow[Any],
    open_at_save: list[InputPosition | None],
) -> Pairs[Input | None]:
    """An input for each item, or None for one that had been read to its end before the save."""
    places = {place[0]: place for place in open_at_save if place}
    readers = InputReaders[Any](scope, open_fn) if scope.meter.workers else None

    def inputs(
        pairs: Pairs[Any], first: int, first_new: int, first_epoch: int
    ) -> Pairs[Input | None]:
        for index, (item, after) in enumerate(pairs, first):
            if index < first_new and index not in places:
                yield None, after
                continue
            opening = _Opening(item, places.get(index, (index, 0)), first_epoch, epoch_of(after))
            items = _read_input(scope, open_fn, opening)
            yield items if readers is None else readers.add(items), after

    # Not the window itself, which will hold this generator.
    pairs = inputs(window.pairs, window.read, window.read_at_save, window.epoch)
    if readers is None:
        return pairs
    ahead: Channel[Input | None] = Channel(scope, scope.meter.workers)
    scope.on_close(ahead.close)
    return ahead.feed(pairs)


class _Opening(NamedTuple):
    """One input, and where in it to start.

    Attributes:
        first_epoch: The epoch in which the stage that opens it started.
        epoch: The item's epoch, in which an inner pipeline is read.
    """

    item: Any
    place: InputPosition
    first_epoch: int
    epoch: int


def _read_input(scope: Scope, open_fn: Callable[[Any], Any], opening: _Opening) -> Items:
    """Each item with the place after it. The input is closed when it ends, fails or is dropped."""
    try:
        with FunctionCall(scope.context.rules):
            box = [open_fn(opening.item)]
            is_sequence = type(box[0]) in iterating.IN_MEMORY
            made = snapshot(box) if is_sequence and scope.place.held else box[0]
            del box
            if isinstance(made, BasePipeline):
                yield from _read_pipeline(scope, stage_of(made), opening)
            elif _is_to_follow_epoch(made):  # A source knows how to pass the epoch on.
                try:
                    options = SourceOptions(on_open=EpochRelay(None).tell)
                    yield from _read_pipeline(scope, source(made, options), opening)
                finally:
                    iterating.close(made)
            else:
                if reader := reader_of(made):
                    scope.meter.opened = reader.as_opened()
                yield from _read_iterable(scope, made, opening)
    except Exception as error:
        origin_text = short_repr(opening.item)
        add_note(error, f"Raised in {scope.meter.name}, by the input opened from {origin_text}.")
        raise


def _is_to_follow_epoch(made: object) -> bool:
    """Whether to call `set_epoch` on an input.

    Only if its `epoch` would show a call by the user. Never on a dataset, which an earlier input
    may still be reading.
    """
    return takes_epoch(made) and shown_epoch(made) is not None and not iterating.has_records(made)


def _read_iterable(
    scope: Scope, made: Any, opening: _Opening
) -> Iterator[tuple[Any, InputPosition]]:
    index, done, *saved = opening.place
    items: Any = None
    is_in_memory = type(made) in iterating.IN_MEMORY
    own: Any = iter if is_in_memory else partial(owned, scope)
    try:
        if done and iterating.is_indexed(made) and done <= len(made):
            items = iterating.by_index(made, range(done, len(made)))
            rest = own(items)
            # A dataset is not asked again for a record that it has given.
            first = fingerprint(made[0], 0, scope.context.rules) if is_in_memory else saved[0]
        else:
            items = iterating.iterate(made)
            rest = own(items)
            item = next(rest, _END)
            if item is _END:
                generators.skip(scope, items, 0, done)
                return
            first = fingerprint(item, 0, scope.context.rules)
            if done:
                generators.skip(scope, items, 1, done)
            else:
                done = 1
                yield item, (index, done, first)
            del item
        if len(saved) == 1 and saved[0] != first:
            first_items_differ(scope)
        counts = itertools.count(done + 1)
        yield from zip(rest, zip(itertools.repeat(index), counts, itertools.repeat(first)))
    finally:
        iterating.close(made, items)


def _read_pipeline(scope: Scope, stage: Stage[Any], opening: _Opening) -> Items:
    index, done, *saved = opening.place
    layout = _lay_out(scope, stage, opening)
    scope.meter.opened = Opened(stage.output.share, layout.root.meter)
    checksum = _checksum_of(layout)
    cursor: Cursor = start_of(opening.epoch)
    has_cursor = len(saved) == 2
    if has_cursor:
        saved_checksum, cursor = saved
        if saved_checksum != checksum:
            raise ResumeError(
                f"The state is from another pipeline: {scope.meter.name} now opens an input with "
                "other stages, seeds, sizes or weights. Resume with the old ones, on the data "
                "that the state was saved with."
            )
    with contextlib.closing(scope.add_guest(layout.root)) as guest:
        try:
            pairs = guest.open(cursor)
            if not has_cursor:
                generators.skip(scope, pairs, 0, done)
            for count, (item, after) in enumerate(pairs, done + 1):
                yield item, (index, count, checksum, after)
        finally:
            if skips := sum(node.meter.skips for _, node in layout.nodes):
                scope.meter.nested_skips.append(skips)


def _checksum_of(layout: StreamLayout) -> int:
    """Its earlier settings are not saved, so those that a replay needs must not change."""
    parts = []
    for stage, node in layout.nodes:
        parts.append(stage.order.describe())
        setting = stage.order.setting
        if setting is not None and node.place.replayed and not setting.is_epoch:
            parts.append(repr(setting.value()))
    return zlib.crc32("".join(parts).encode())


def _lay_out(scope: Scope, last: Stage[Any], opening: _Opening) -> StreamLayout:
    if any(stage.execution.collective for stage in last.walk()):
        raise ValueError(f"An input of {scope.meter.name} has sync_hosts. Move it to the end.")
    index = opening.place[0]
    place = scope.place._replace(nesting=(*scope.place.nesting, index), one_for_one=False)
    prefix = f"{scope.label}/{opening.first_epoch}.{index}/"
    return StreamLayout(last, scope.context, place, prefix)
