"""The first stage of a pipeline: it opens a factory or an iterable, once for each pass."""

import collections
import contextlib
import dataclasses
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from prefetch._batch.copies import copy_arrays
from prefetch._batch.ownership import snapshot
from prefetch._errors import NamingErrors, ResumeError
from prefetch._interop import iterating, pytorch
from prefetch._interop.iterating import IN_MEMORY, is_indexed, iterate
from prefetch._interpreter import is_shared
from prefetch._runtime import leftovers, sharing
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import PASSES_CURSORS_ON, Execution, Order, Output
from prefetch._stages.holding import OF_SEQUENCES, owned
from prefetch._stages.replay_checks import ITEMS_FINGERPRINTED, FirstItems, InnerStream
from prefetch._stages.splitting import log_whole_sequence, own_positions
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, pop, start_of
from prefetch._state.default_seeds import FunctionCall
from prefetch._state.draws import shuffled_indices
from prefetch._state.history import Mark

_END = object()
_SEQUENCES = (list, tuple, range, str, np.ndarray, collections.deque)
_OWN_EPOCHS = (
    "its factory returns a pipeline that counts epochs of its own. Pass the pipeline itself, "
    "not a function that returns it"
)


Marks = tuple[Mark, ...]


class SourceOpener:
    """A factory or an iterable. It refuses a second pass over an iterator.

    Attributes:
        unresumable: Why no position in it can be restored, or "" if any can.
        single_pass: Whether it is a one-shot iterator.
        indexed: Whether any item can be read alone.
    """

    def __init__(self, given: Any, *, takes_epoch: bool = False) -> None:
        if not (callable(given) or isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise TypeError(
                f"A source must be an iterable, or a function that returns one, not "
                f"{type(given).__name__}."
            )
        self.is_factory = takes_epoch or (callable(given) and not iterating.has_records(given))
        self.unresumable = "" if self.is_factory else why_unresumable(given)
        self.single_pass = isinstance(given, Iterator) and not _may_rewind(given)
        self.indexed = not self.is_factory and is_indexed(given)
        self._takes_epoch = takes_epoch
        # An iterator is handed to its one pass, so that the recipe does not keep it alive.
        self._given = [given]
        self._previous: Callable[[], object] = lambda: None

    def length(self) -> int | None:
        if not self.single_pass and not self.is_factory:
            with contextlib.suppress(Exception):  # Each library has its own way to say "unknown".
                return len(self._given[0])
        return None

    def one_pass(self, scope: Scope) -> contextlib.AbstractContextManager[None]:
        if self.single_pass or type(self._given[0]) in IN_MEMORY:
            return contextlib.nullcontext()
        return sharing.one_pass(scope, self._given[0])

    def make(self, epoch: int) -> list[Any]:
        """The iterable of a new pass, in a box that `iterate` empties."""
        try:
            given = self._given.pop() if self.single_pass else self._given[0]
        except IndexError:
            raise _second_pass() from None
        if self._takes_epoch:
            return [given(epoch)]
        return [given() if self.is_factory else given]

    def iterate(
        self, scope: Scope, box: list[Any], resuming: bool, knows_epoch: bool = False
    ) -> Iterator[Any]:
        """The items of what `make` gave, for a stage whose items are not the source's own."""
        return self.open(scope, box, resuming, knows_epoch, is_source=False)[0]

    def open(
        self,
        scope: Scope,
        box: list[Any],
        resuming: bool,
        knows_epoch: bool = False,
        is_source: bool = True,
    ) -> tuple[Iterator[Any], leftovers.Loan | None]:
        """The items of what `make` gave. Only a count of references says who else holds it."""
        rewinds = pytorch.is_from_torch(box[0])
        is_in_memory = isinstance(box[0], _SEQUENCES)
        goes_on = isinstance(box[0], Iterator) and leftovers.goes_on(box[0])
        may_rewind = isinstance(box[0], Iterator) and not goes_on
        box[0] = iterate(box[0])
        goes_on = goes_on or isinstance(box[0], types.GeneratorType)
        shared = is_shared(box)
        is_reused = shared and not self.single_pass and not rewinds and self._is_reused(box[0])
        if is_reused and not may_rewind:
            raise _second_pass()
        reader = reader_of(box[0])
        if reader is not None:
            scope.meter.opened = reader.as_opened()
        if reader is not None and reader.position.cursor != start_of(0):
            if not (self._takes_epoch or knows_epoch):
                scope.run.obstacle = _OWN_EPOCHS
                if resuming:
                    raise ValueError(f"This stream cannot be resumed: {_OWN_EPOCHS}.")
        is_borrowed = shared or self.single_pass or reader is not None
        # What a stream of ours has buffered is its own already.
        is_safe = is_in_memory or (reader is not None and reader.stopwatch.meter.is_plain_buffer)
        is_safe = is_safe or type(box[0]) in OF_SEQUENCES or not is_source
        iterator: Iterator[Any] = box[0] if not is_borrowed else iter(())
        loan = None
        if is_borrowed:
            take = _taker(scope, is_safe) if goes_on and is_source else None
            borrowed = sharing.Borrowed(scope, box, take)
            iterator, loan = borrowed.items(), borrowed.loan
        if isinstance(iterator, types.GeneratorType):
            scope.on_close(partial(_close, iterator, scope.meter.name))
        items = iterator if is_safe or loan else owned(scope, iterator)
        return itertools.chain(_first_of_second_pass(items), items) if is_reused else items, loan

    def _is_reused(self, iterator: Iterator[Any]) -> bool:
        if iterator is self._previous():
            return True
        try:
            self._previous = weakref.ref(iterator)
        except TypeError:  # As for `iter([])`. Someone else holds it anyway.
            self._previous = lambda: iterator
        return False


def _first_of_second_pass(items: Iterator[Any]) -> Iterator[Any]:
    """An iterator that is empty the second time has not rewound after all."""
    box = list(itertools.islice(items, 1))
    if not box:
        raise _second_pass()
    yield box.pop()


def _taker(scope: Scope, is_safe: bool) -> Callable[[list[Any]], Any]:
    """An item that may be handed to another stream is held too, though it is placed at once."""
    place = scope.place
    may_be_handed_on = place.one_for_one and place.read_ahead and not place.promised
    if is_safe or not (place.held or may_be_handed_on):
        return operator.itemgetter(0)
    memory = scope.memory
    memory.expect_ahead(place.read_ahead)
    return lambda box: snapshot(box, memory.for_next_batch())


def skip(scope: Scope, iterator: Iterator[Any], done: int, wanted: int) -> None:
    """Takes `iterator` from item `done` to item `wanted`."""
    for count in range(done, wanted):
        scope.check()
        if next(iterator, _END) is _END:
            raise ends_early(wanted, count)


def ends_early(wanted: int, length: int) -> ValueError:
    return ResumeError(
        f"The state is {wanted} items into the source, which now ends after {length}. "
        "Resume on the data that the state was saved with."
    )


def _close(generator: Generator[Any, Any, Any], name: str) -> None:
    """Dropping it is not enough, since whoever has looked at this thread's stack holds it too."""
    try:
        generator.close()
    except Exception:
        logging.exception("prefetch: %s raised an error as it was being closed.", name)


def _may_rewind(iterator: object) -> bool:
    return callable(iterator) or pytorch.is_from_torch(iterator) or not leftovers.goes_on(iterator)


def why_unresumable(given: object) -> str:
    if isinstance(given, Iterator) and leftovers.goes_on(given):
        return (
            "its source is a one-shot iterator, which cannot be read again from its start. "
            "Build it in a factory: Pipeline(lambda: ...)"
        )
    if isinstance(given, set | frozenset):
        return "its source is a set, whose order differs between processes. Sort it"
    sampler = pytorch.random_sampler_in(given)
    if sampler is not None:
        return (
            f"torch's {type(sampler).__name__} draws from a generator that a state cannot hold. "
            "Use prefetch.DataLoader with shuffle=True or weights=, or a sampler with a fixed order"
        )
    return ""


def _second_pass() -> RuntimeError:
    return RuntimeError(
        "This pipeline has already made a pass over its source, a one-shot iterator. Build a "
        "fresh one in a factory, as in Pipeline(lambda: my_generator())."
    )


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
        call = FunctionCall(scope.run.rules, restarts=not opener.single_pass)
        with opener.one_pass(scope), NamingErrors(options.name), call:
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
            if options.length is not None and scope.only_for is None and not scope.leaves_out:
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
    length = opener.length if options.length is None else lambda: options.length
    order = Order(
        describe,
        "" if has_own_state else opener.unresumable,
        single_pass=opener.single_pass,
        is_permutable=opener.indexed,
        varies_by_epoch=options.takes_epoch,
        items_left=lambda cursor: (length() or 0) - items_from_source(cursor),
    )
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

    execution = Execution(holds=False, copies=True, one_for_one=True)
    return upstream.then(
        "copy", run, order=PASSES_CURSORS_ON, execution=execution, output=upstream.output
    )


def promised(stage: Stage[Any]) -> Stage[Any]:
    return dataclasses.replace(stage, output=dataclasses.replace(stage.output, promised=True))


def _known_of(given: object) -> Output:
    """A stream of ours knows how its batches lie among the hosts."""
    reader = reader_of(given)
    if reader is None:
        return Output(lists=pytorch.lists_in_batches(given))
    return Output(
        batch_axis=reader.output.batch_axis, share=reader.output.share, lists=reader.output.lists
    )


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
        self._loan: leftovers.Loan | None = None

    def pairs(self, box: list[Any]) -> Pairs[Any]:
        indexed = iterating.is_indexed(box[0])
        in_memory = type(box[0]) in iterating.IN_MEMORY
        fingerprinted = not self._opener.unresumable and type(box[0]) is not range
        if indexed and not in_memory:
            # A dataset that was given as it is has one order. A factory may shuffle it each time.
            fingerprinted = self._opener.is_factory and not self._scope.place.nesting
        hosts = self._scope.only_for
        if self._scope.leaves_out:
            self._done = min(self._scope.leaves_out, len(box[0]))
        read_in_any_case = ITEMS_FINGERPRINTED if fingerprinted and not in_memory else 0
        jumps = indexed and (hosts or self._scope.shuffles or self._done > read_in_any_case)
        if fingerprinted and (jumps or in_memory):
            first = range(min(ITEMS_FINGERPRINTED, len(box[0])))
            for item in iterating.by_index(box[0], first):
                self._first.add(item)
        if jumps:
            total = len(box[0])
            if self._done > total:
                raise ends_early(self._done, total)
            if hosts is not None and in_memory:
                log_whole_sequence(self._scope, self._epoch, box[0])
            positions, counts = own_positions(self._done, total, hosts)
            shuffles = self._scope.shuffles
            indices = shuffled_indices(positions, total, shuffles) if shuffles else positions
            items = iterating.by_index(box[0], indices)
            items = items if isinstance(box[0], _SEQUENCES) else owned(self._scope, items)
            return zip(items, self._cursors(counts))
        items, self._loan = self._opener.open(self._scope, box, resuming=self._done > 0)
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
            while count < ITEMS_FINGERPRINTED and (box := list(itertools.islice(items, 1))):
                count += 1
                self._first.add(box[0])
                if count > self._done:
                    yield iter([(box.pop(), next(self._cursors(iter([count]))))])
                self._scope.check()
            if count < ITEMS_FINGERPRINTED:
                if count < self._done:
                    raise ends_early(self._done, count)
                return
        skip(self._scope, items, count, self._done)
        # A zip does not pass `close` on to a generator, which the caller may still hold.
        yield zip(items, self._cursors(itertools.count(max(count, self._done) + 1)))

    def _cursors(self, counts: Iterator[int]) -> Iterator[Cursor]:
        marks: list[Iterator[Mark]] = list(map(itertools.repeat, self._first.marks + self._marks))
        if self._loan is not None and self._loan.kept is None:
            counts, again = itertools.tee(counts)
            marks.append(map(partial(Mark, self._loan.history, self._epoch), again))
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
