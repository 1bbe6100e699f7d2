"""The first stage of a pipeline: a factory or an iterable."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prefetch._batch.copies import copy_arrays
from prefetch._errors import NamingErrors
from prefetch._interop import iterating
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import PASSES_CURSORS_ON, Execution, Order, Output
from prefetch._stages import origin as origins
from prefetch._stages.first_items import ITEMS_FINGERPRINTED, FirstItems
from prefetch._stages.inner_stream import InnerStream
from prefetch._stages.origin import SourceOpener
from prefetch._stages.splitting import own_positions
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, pop, start_of
from prefetch._state.history import Mark

Marks = tuple[Mark, ...]


class SourceOptions(NamedTuple):
    """What a source may have beyond its items. A plain generator needs none of it.

    Attributes:
        takes_epoch: Whether the factory is called with the epoch.
        on_open: Sees each pass's iterable first. Gives the cursor less its marks, and new marks.
        wrap: Stands between that iterable and the stage.
        read_by_own_state: Reads it, for a source that does not resume by its position.
    """

    name: str | None = None
    length: int | None = None
    takes_epoch: bool = False
    on_open: Callable[[Scope, Cursor, Any], tuple[Cursor, Marks]] | None = None
    wrap: Callable[[Scope, Any], Any] | None = None
    read_by_own_state: Callable[[Scope, Cursor, Any, Marks], Pairs[Any]] | None = None


def source(given: object, options: SourceOptions) -> Stage[Any]:
    opener = SourceOpener(given, takes_epoch=options.takes_epoch)
    has_own_state = options.read_by_own_state is not None

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        with opener.one_pass(scope), NamingErrors(options.name):
            box = opener.make(epoch_of(cursor))
            marks: Marks = ()
            if options.on_open is not None:
                cursor, marks = options.on_open(scope, cursor, box[0])
            if options.wrap is not None:
                box[0] = options.wrap(scope, box[0])
            if options.read_by_own_state is not None:
                pairs = options.read_by_own_state(scope, cursor, box.pop(), marks)
            else:
                pairs = _Pass(scope, cursor, opener, marks).pairs(box)
            del box
            if options.length is not None and scope.only_for is None:
                pairs = _of_length(pairs, cursor, options.length, scope.meter.name)
            yield from pairs

    def describe() -> str:
        if has_own_state:
            return "source(own_state=True)"
        length = opener.length()
        return "source" if length is None else f"source(length={length})"

    def check() -> None:
        if options.length is not None and opener.length() not in (None, options.length):
            raise ValueError(
                f"The source has {opener.length()} items, but length={options.length}. "
                "Leave length out."
            )

    name = options.name or f"source({name_of(given)})"
    order = Order(describe, "" if has_own_state else opener.unresumable)
    order = dataclasses.replace(order, single_pass=opener.single_pass, draws=opener.draws)
    length = opener.length if options.length is None else lambda: options.length
    indexed = opener.indexed and not has_own_state and options.wrap is None
    output = dataclasses.replace(_known_of(given), length=length, indexed=indexed)
    return Stage(name, run, (), order, Execution(), output, check)


def adopted(stage: Stage[Any], name: str | None, has_options: bool) -> Stage[Any]:
    """Another pipeline's last stage, as a source."""
    if has_options:
        raise ValueError(
            "length, own_state and relay_epoch are for a pipeline's first source, and this one is "
            "a Pipeline. Pass them where that was made."
        )
    return dataclasses.replace(stage, name=name) if name else stage


def copied(upstream: Stage[Any]) -> Stage[Any]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        return ((copy_arrays(item), after) for item, after in scope.open(cursor))

    return upstream.then("copy", run, order=PASSES_CURSORS_ON, output=upstream.output)


def _known_of(given: object) -> Output:
    """A stream of ours knows how its batches lie among the hosts."""
    reader = reader_of(given)
    if reader is None:
        return Output()
    return Output(batch_axis=reader.output.batch_axis, share=reader.output.share)


class _Pass:
    """One pass of a source that resumes by its position."""

    def __init__(self, scope: Scope, cursor: Cursor, opener: SourceOpener, marks: Marks) -> None:
        self._first = FirstItems(scope, cursor)
        self._epoch = epoch_of(cursor)
        _, self._done = pop(self._first.cursor, 0)
        self._scope = scope
        self._opener = opener
        self._marks = marks
        self._inner: InnerStream | None = None

    def pairs(self, box: list[Any]) -> Pairs[Any]:
        indexed = iterating.is_indexed(box[0])
        in_memory = type(box[0]) in iterating.IN_MEMORY
        fingerprinted = not self._opener.unresumable and type(box[0]) is not range
        if indexed and not in_memory:
            # A dataset that was given as it is has one order. A factory may shuffle it each time.
            fingerprinted = self._opener.is_factory and not self._scope.place.nesting
        hosts = self._scope.only_for
        read_in_any_case = ITEMS_FINGERPRINTED if fingerprinted and not in_memory else 0
        jumps = indexed and (hosts is not None or self._done > read_in_any_case)
        if fingerprinted and (jumps or in_memory):
            first = range(min(ITEMS_FINGERPRINTED, len(box[0])))
            for item in iterating.by_index(box[0], first):
                self._first.add(item)
        if jumps:
            total = len(box[0])
            if self._done > total:
                raise origins.ends_early(self._done, total)
            indices, counts = own_positions(self._done, total, hosts)
            return zip(iterating.by_index(box[0], indices), self._cursors(counts))
        items = self._opener.iterate(self._scope, box, resuming=self._done > 0)
        if in_memory:
            return zip(items, self._cursors(itertools.count(1)))
        reader = None if self._opener.unresumable else reader_of(box[0])
        # One that has run before counts epochs of its own, so its positions differ on resume.
        if reader is not None and reader.position.cursor == start_of(0):
            self._inner = InnerStream(self._scope, self._first.cursor, reader.position)
            items = self._inner.checked(items)
        return itertools.chain.from_iterable(self._parts(items, fingerprinted))

    def _parts(self, items: Iterator[Any], fingerprinted: bool) -> Iterator[Pairs[Any]]:
        """A pair at a time at first, and then all the rest with none of our code in between."""
        count = 0
        if fingerprinted:
            for count, item in zip(range(1, ITEMS_FINGERPRINTED + 1), items):
                self._first.add(item)
                if count > self._done:
                    yield zip([item], self._cursors(iter([count])))
                self._scope.check()
            if count < ITEMS_FINGERPRINTED:
                if count < self._done:
                    raise origins.ends_early(self._done, count)
                return
        origins.skip(self._scope, items, count, self._done)
        # A zip does not pass `close` on to a generator, which the caller may still hold.
        yield zip(items, self._cursors(itertools.count(max(count, self._done) + 1)))

    def _cursors(self, counts: Iterator[int]) -> Iterator[Cursor]:
        marks = map(itertools.repeat, self._first.marks + self._marks)
        cursors = zip(itertools.repeat(self._epoch), counts, *marks)
        return cursors if self._inner is None else map(self._inner.marked, cursors)


def _of_length(pairs: Pairs[Any], cursor: Cursor, length: int, name: str) -> Pairs[Any]:
    count = items_from_source(cursor)
    for count, pair in enumerate(pairs, count + 1):  # noqa: B020
        if count > length:
            raise ValueError(f"{name} has more items than length={length}. Correct the length.")
        yield pair
    if count < length:
        raise ValueError(
            f"{name} has ended after {count} items, but length={length}. Check that the data is "
            "whole, or correct the length."
        )
