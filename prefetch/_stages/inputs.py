"""Reads one of the inputs that `flat_map` and `interleave` open as they run."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from prefetch._batch.ownership import snapshot
from prefetch._errors import ResumeError, add_note, short_repr
from prefetch._interop import iterating
from prefetch._interop.set_epoch import shown_epoch, takes_epoch
from prefetch._runtime.epochs import Chain, stage_of
from prefetch._runtime.meter import Opened
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import RunLayout, Stage
from prefetch._stages import generators
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._stages.holding import owned
from prefetch._stages.replay_checks import first_items_differ
from prefetch._stages.sources import SourceOptions, source
from prefetch._state.cursor import Cursor, start_of
from prefetch._state.default_seeds import FunctionCall
from prefetch._state.fingerprint import fingerprint

# An input's index and how many items it has given. An iterable adds a fingerprint of its first
# item. A pipeline adds a checksum of its recipe, and its own cursor.
InputPosition = tuple[Any, ...]
Items = Generator[tuple[Any, InputPosition], None, None]

_END = object()


class Opening(NamedTuple):
    """One input, and where in it to start.

    Attributes:
        first_epoch: The epoch in which the stage that opens it started.
        epoch: The epoch of the item, in which a pipeline is run.
    """

    item: Any
    place: InputPosition
    first_epoch: int
    epoch: int


def read_input(scope: Scope, open_fn: Callable[[Any], Any], opening: Opening) -> Items:
    """Each item with the place after it. The input is closed when it ends, fails or is dropped."""
    try:
        with FunctionCall(scope.run.rules):
            box = [open_fn(opening.item)]
            is_sequence = type(box[0]) in iterating.IN_MEMORY
            made = snapshot(box) if is_sequence and scope.place.held else box[0]
            del box
            if isinstance(made, Chain):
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
    """Not if the function's own call could go unseen, or ours reach a pass that is still open."""
    return takes_epoch(made) and shown_epoch(made) is not None and not iterating.has_records(made)


def _read_iterable(
    scope: Scope, made: Any, opening: Opening
) -> Iterator[tuple[Any, InputPosition]]:
    if not isinstance(made, Iterable) and not hasattr(made, "__getitem__"):
        raise TypeError(
            f"The function of {scope.meter.name} returned {type(made).__name__}. Return an "
            "iterable or a Pipeline, or use map for one result."
        )
    index, done, *saved = opening.place
    items: Any = None
    is_in_memory = type(made) in iterating.IN_MEMORY
    own: Any = iter if is_in_memory else partial(owned, scope)
    try:
        if done and iterating.is_indexed(made) and done <= len(made):
            items = iterating.by_index(made, range(done, len(made)))
            rest = own(items)
            # A dataset is not asked again for a record that it has given.
            first = fingerprint(made[0], 0, scope.run.rules) if is_in_memory else saved[0]
        else:
            items = iterating.iterate(made)
            rest = own(items)
            item = next(rest, _END)
            if item is _END:
                generators.skip(scope, items, 0, done)
                return
            first = fingerprint(item, 0, scope.run.rules)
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


def _read_pipeline(scope: Scope, stage: Stage[Any], opening: Opening) -> Items:
    index, done, *saved = opening.place
    layout = _lay_out(scope, stage, opening)
    scope.meter.opened = Opened(stage.output.share, layout.root.meter)
    recipe = _checksum_of(layout)
    cursor: Cursor = start_of(opening.epoch)
    has_cursor = len(saved) == 2
    if has_cursor:
        saved_recipe, cursor = saved
        if saved_recipe != recipe:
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
                yield item, (index, count, recipe, after)
        finally:
            if skips := sum(node.meter.skips for _, node in layout.nodes):
                scope.meter.nested_skips.append(skips)


def _checksum_of(layout: RunLayout) -> int:
    """Its earlier settings are not saved, so those that a replay needs must not change."""
    parts = []
    for stage, node in layout.nodes:
        parts.append(stage.order.describe())
        setting = stage.order.setting
        if setting is not None and node.place.replayed and not setting.is_epoch:
            parts.append(repr(setting.value()))
    return zlib.crc32("".join(parts).encode())


def _lay_out(scope: Scope, last: Stage[Any], opening: Opening) -> RunLayout:
    for stage in last.walk():
        if stage.execution.collective:
            raise ValueError(f"An input of {scope.meter.name} has sync_hosts. Make that the last.")
        if stage.order.unresumable and not stage.order.single_pass:  # That one is made anew.
            scope.run.obstacle = stage.order.unresumable
        if stage.check is not None:
            stage.check()
    index = opening.place[0]
    place = dataclasses.replace(
        scope.place, nesting=(*scope.place.nesting, index), one_for_one=False
    )
    return RunLayout(last, scope.run, place, prefix=f"{scope.label}/{opening.first_epoch}.{index}/")
