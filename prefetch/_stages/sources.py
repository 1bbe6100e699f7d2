"""The first stage of a pipeline: a factory or an iterable."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prefetch._batch.copies import copy_arrays
from prefetch._core.cursor import Cursor, Pairs, epoch_of, pop, pop_mark
from prefetch._core.fingerprint import fingerprint
from prefetch._core.history import Mark
from prefetch._core.traits import PASSES_CURSORS_ON, Execution, Order, Output
from prefetch._errors import NamingErrors
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._stages import origin as origins
from prefetch._stages import own_state
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._stages.origin import Origin
from prefetch._stages.splitting import own_positions

_ITEMS_FINGERPRINTED = 8


class SourceOptions(NamedTuple):
    """Those of `Pipeline`, and two for the library's own use.

    Attributes:
        takes_epoch: Whether the factory is called with the epoch.
        wrap: Stands between the source's iterable and the stage.
    """

    name: str | None = None
    length: int | None = None
    own_state: bool = False
    takes_epoch: bool = False
    wrap: Callable[[Scope, Any], Any] | None = None


def source(given: object, options: SourceOptions) -> Stage[Any]:
    origin = Origin(given, takes_epoch=options.takes_epoch)
    relay = EpochRelay(always=options.own_state)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        with origin.one_pass(scope), NamingErrors(options.name):
            box = origin.make(epoch_of(cursor))
            marks: tuple[Mark, ...] = ()
            if not options.takes_epoch:
                cursor, marks = relay.tell(scope, cursor, box[0])
            if options.wrap is not None:
                box[0] = options.wrap(scope, box[0])
            if options.own_state:
                pairs = own_state.pairs(scope, cursor, box.pop(), marks)
            else:
                pairs = _Pass(scope, cursor, origin, marks).pairs(box)
            del box
            if options.length is not None and scope.only_for is None:
                pairs = _of_length(pairs, cursor, options.length, scope.meter.name)
            yield from pairs

    def describe() -> str:
        if options.own_state:
            return "source(own_state=True)"
        length = origin.length()
        return "source" if length is None else f"source(length={length})"

    def check() -> None:
        if options.length is not None and origin.length() not in (None, options.length):
            raise ValueError(
                f"The source has {origin.length()} items, but length={options.length}. "
                "Leave length out."
            )

    name = options.name or f"source({name_of(given)})"
    order = Order(describe, "" if options.own_state else origin.unresumable)
    order = dataclasses.replace(order, single_pass=origin.single_pass)
    length = origin.length if options.length is None else lambda: options.length
    indexed = origin.indexed and not options.own_state and options.wrap is None
    output = dataclasses.replace(_known_of(given), length=length, indexed=indexed)
    return Stage(name, run, (), order, Execution(), output, check)


def adopted(stage: Stage[Any], options: SourceOptions) -> Stage[Any]:
    """Another pipeline's last stage, as a source."""
    if options.length is not None or options.own_state:
        raise ValueError(
            "length and own_state are for a pipeline's first source, and this one is a Pipeline. "
            "Pass them where that was made."
        )
    return dataclasses.replace(stage, name=options.name) if options.name else stage


def copied(upstream: Stage[Any]) -> Stage[Any]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        return ((copy_arrays(item), after) for item, after in scope.open(cursor))

    execution = Execution(runs_user_code=False)
    return upstream.then(
        "copy", run, order=PASSES_CURSORS_ON, execution=execution, output=upstream.output
    )


def _known_of(given: object) -> Output:
    """A stream of ours knows how its batches lie among the hosts."""
    reader = reader_of(given)
    if reader is None:
        return Output()
    return Output(batch_axis=reader.output.batch_axis, share=reader.output.share)


class _Pass:
    """One pass by position. The first items go into a fingerprint, which a resume compares."""

    def __init__(
        self, scope: Scope, cursor: Cursor, origin: Origin, marks: tuple[Mark, ...]
    ) -> None:
        self._history = scope.history()
        cursor, saved = pop_mark(cursor, self._history)
        self._epoch = epoch_of(cursor)
        _, self._done = pop(cursor, 0)
        reached = self._history.reached
        self._expected = reached if reached and reached.epoch == self._epoch else saved
        self._scope = scope
        self._origin = origin
        self._marks = marks
        self._own: tuple[Mark, ...] = ()

    def pairs(self, box: list[Any]) -> Pairs[Any]:
        in_memory = type(box[0]) in origins.IN_MEMORY
        if in_memory and type(box[0]) is not range:
            for item in itertools.islice(box[0], _ITEMS_FINGERPRINTED):
                self._add_to_fingerprint(item)
        hosts = self._scope.only_for
        if (self._done or hosts) and origins.is_indexed(box[0]):
            total = len(box[0])
            if self._done > total:
                raise origins.ends_early(self._done, total)
            indices, counts = own_positions(self._done, total, hosts)
            return zip(origins.by_index(box[0], indices), self._cursors(counts))
        # A dataset that is read by index has one order, and may well augment its records.
        fingerprinted = not (origins.is_indexed(box[0]) or self._origin.unresumable)
        items = self._origin.iterate(self._scope, box, resuming=self._done > 0)
        if in_memory:
            return zip(items, self._cursors(itertools.count(1)))
        return itertools.chain.from_iterable(self._parts(items, fingerprinted))

    def _parts(self, items: Iterator[Any], fingerprinted: bool) -> Iterator[Pairs[Any]]:
        """A pair at a time at first, and then all the rest with none of our code in between."""
        count = 0
        if fingerprinted:
            for count, item in zip(range(1, _ITEMS_FINGERPRINTED + 1), items):
                self._add_to_fingerprint(item)
                if count > self._done:
                    yield zip([item], self._cursors(iter([count])))
                self._scope.check()
            if count < _ITEMS_FINGERPRINTED:
                if count < self._done:
                    raise origins.ends_early(self._done, count)
                return
        origins.skip(self._scope, items, count, self._done)
        # A zip does not pass `close` on to a generator, which the caller may still hold.
        yield zip(items, self._cursors(itertools.count(max(count, self._done) + 1)))

    def _cursors(self, counts: Iterator[int]) -> Iterator[Cursor]:
        marks = map(itertools.repeat, self._own + self._marks)
        return zip(itertools.repeat(self._epoch), counts, *marks)

    def _add_to_fingerprint(self, item: object) -> None:
        count, checksum = (self._own[0].steps, self._own[0].check) if self._own else (0, 0)
        mark = Mark(self._history, self._epoch, count + 1, fingerprint(item, checksum))
        self._own = (mark,)
        expected = self._expected
        if expected and expected.steps == mark.steps and expected.check != mark.check:
            self._scope.run.warn_once(
                "replay",
                f"The replay of {self._scope.meter.name} differs: its first items are not those "
                "that it gave before the state was saved, so items may be lost or repeated. Make "
                "the source deterministic, or let it depend on the epoch with Pipeline.per_epoch.",
            )


def _of_length(pairs: Pairs[Any], cursor: Cursor, length: int, name: str) -> Pairs[Any]:
    count = cursor[1] if cursor[1:] else 0  # A source's first entry counts its items.
    for count, pair in enumerate(pairs, count + 1):  # noqa: B020
        if count > length:
            raise ValueError(f"{name} has more items than length={length}. Correct the length.")
        yield pair
    if count < length:
        raise ValueError(
            f"{name} has ended after {count} items, but length={length}. Check that the data is "
            "whole, or correct the length."
        )
