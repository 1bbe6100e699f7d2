"""The first stage of a pipeline: it opens a factory, an iterable or a dataset for each epoch."""

import collections
import contextlib
import dataclasses
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from prefetch._errors import NamingErrors
from prefetch._interop import iterating, pytorch
from prefetch._interop.iterating import IN_MEMORY, is_indexed, iterate
from prefetch._interpreter import is_shared
from prefetch._runtime import leftovers, sharing
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import Execution, Order, Output
from prefetch._stages import generators
from prefetch._stages.holding import OF_SEQUENCES, owned
from prefetch._stages.own_state import read_by_own_state
from prefetch._stages.replay_checks import ITEMS_FINGERPRINTED, InnerStream
from prefetch._stages.splitting import log_whole_sequence, own_positions
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, start_of
from prefetch._state.default_seeds import FunctionCall
from prefetch._state.history import Mark
from prefetch._state.randomness import shuffled_indices

_SEQUENCES = (list, tuple, range, str, np.ndarray, collections.deque)
_OWN_EPOCHS = (
    "its factory returns a pipeline that counts epochs of its own. Pass the pipeline itself, "
    "not a function that returns it"
)


Marks = tuple[Mark, ...]


class SourceOpener:
    """A factory or an iterable. Opening a one-shot iterator twice is an error.

    Attributes:
        unresumable: Why no position in it can be restored, or "" if any can.
        is_one_shot: Whether it is a one-shot iterator.
        indexed: Whether any item can be read alone.
    """

    def __init__(self, given: Any, *, takes_epoch: bool = False) -> None:
        if not (callable(given) or isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise TypeError(
                f"A source must be an iterable, or a function that returns one, not "
                f"{type(given).__name__}."
            )
        self.is_factory = takes_epoch or (callable(given) and not iterating.has_records(given))
        self.unresumable = "" if self.is_factory else _why_unresumable(given)
        self.is_one_shot = isinstance(given, Iterator) and not _may_rewind(given)
        self.indexed = not self.is_factory and is_indexed(given)
        self.takes_epoch = takes_epoch
        # `make` takes an iterator out, so that the pipeline does not keep it alive.
        self._given = [given]
        self._previous: Callable[[], object] = lambda: None

    def length(self) -> int | None:
        if not self.is_one_shot and not self.is_factory:
            with contextlib.suppress(Exception):  # Each library has its own way to say "unknown".
                return len(self._given[0])
        return None

    def in_use(self, scope: Scope) -> contextlib.AbstractContextManager[None]:
        if self.is_one_shot or type(self._given[0]) in IN_MEMORY:
            return contextlib.nullcontext()
        return sharing.in_use(scope, self._given[0])

    def make(self, epoch: int) -> list[Any]:
        """The iterable of a new epoch, in a box for `open`."""
        try:
            given = self._given.pop() if self.is_one_shot else self._given[0]
        except IndexError:
            raise _already_read() from None
        if self.takes_epoch:
            return [given(epoch)]
        return [given() if self.is_factory else given]

    def is_stable(self, scope: Scope, made: object) -> bool:
        """Whether items need no snapshot. A repeated factory may overwrite the array it gave."""
        if isinstance(made, np.ndarray) and self.is_factory and scope.place.repeated:
            return False
        return isinstance(made, _SEQUENCES)

    def open(
        self, scope: Scope, box: list[Any], is_source: bool = True
    ) -> tuple[Iterator[Any], leftovers.Loan | None]:
        """The items of what `make` gave. Only a count of references says who else holds it."""
        rewinds = pytorch.is_from_torch(box[0])
        is_stable = self.is_stable(scope, box[0])
        goes_on = isinstance(box[0], Iterator) and leftovers.goes_on(box[0])
        may_rewind = isinstance(box[0], Iterator) and not goes_on
        box[0] = iterate(box[0])
        goes_on = goes_on or isinstance(box[0], types.GeneratorType)
        shared = is_shared(box)
        is_reused = shared and not self.is_one_shot and not rewinds and self._is_reused(box[0])
        if is_reused and not may_rewind:
            raise _already_read()
        reader = reader_of(box[0])
        if reader is not None:
            scope.meter.opened = reader.as_opened()
        # An inner stream already owns the items that it has buffered.
        is_safe = is_stable or (reader is not None and reader.stopwatch.meter.is_plain_buffer)
        items, loan = generators.open_iterator(
            scope,
            box,
            is_borrowed=shared or self.is_one_shot or reader is not None,
            goes_on=goes_on and is_source,
            is_safe=is_safe or type(box[0]) in OF_SEQUENCES or not is_source,
        )
        return itertools.chain(_first_of_reused(items), items) if is_reused else items, loan

    def _is_reused(self, iterator: Iterator[Any]) -> bool:
        if iterator is self._previous():
            return True
        try:
            self._previous = weakref.ref(iterator)
        except TypeError:  # As for `iter([])`. Someone else holds it anyway.
            self._previous = lambda: iterator
        return False


def _first_of_reused(items: Iterator[Any]) -> Iterator[Any]:
    """An iterator that is empty the second time has not rewound after all."""
    box = list(itertools.islice(items, 1))
    if not box:
        raise _already_read()
    yield box.pop()


def _may_rewind(iterator: object) -> bool:
    return callable(iterator) or pytorch.is_from_torch(iterator) or not leftovers.goes_on(iterator)


def _why_unresumable(given: object) -> str:
    if isinstance(given, Iterator) and leftovers.goes_on(given):
        return generators.ONE_SHOT
    if isinstance(given, set | frozenset):
        return "its source is a set, whose order differs between processes. Sort it"
    sampler = pytorch.random_sampler_in(given)
    if sampler is not None:
        return (
            f"torch's {type(sampler).__name__} uses an RNG that a state cannot hold. "
            "Use prefetch.DataLoader with shuffle=True or weights=, or a sampler with a fixed order"
        )
    return ""


def _already_read() -> RuntimeError:
    return RuntimeError(
        "This pipeline has already read its source, a one-shot iterator. Build a "
        "fresh one in a factory, as in Pipeline(lambda: my_generator())."
    )


class SourceOptions(NamedTuple):
    """What a source may have beyond its items.

    Attributes:
        takes_epoch: Whether the factory is called with the epoch.
        on_open: Gets each epoch's iterable. Returns the cursor without its marks, and new marks.
        wrap: Stands between that iterable and the stage.
        own_state: Whether it resumes by a state of its own, and not by its position.
    """

    name: str | None = None
    length: int | None = None
    own_state: bool = False
    takes_epoch: bool = False
    on_open: Callable[[Scope, Cursor, Any], tuple[Cursor, Marks]] | None = None
    wrap: Callable[[Scope, Any], Any] | None = None


def source(given: object, options: SourceOptions) -> Stage[Any]:
    opener = SourceOpener(given, takes_epoch=options.takes_epoch)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        call = FunctionCall(scope.context.rules, restarts=not opener.is_one_shot)
        with opener.in_use(scope), NamingErrors(options.name), call:
            box = opener.make(epoch_of(cursor))
            marks: Marks = ()
            if options.on_open is not None:
                cursor, marks = options.on_open(scope, cursor, box[0])
            if options.wrap is not None:
                box[0] = options.wrap(scope, box[0])
            if options.own_state:
                if pytorch.has_unsaved_draws(box[0]):
                    scope.context.obstacle = _why_unresumable(box[0])
                pairs = read_by_own_state(scope, cursor, box.pop(), marks)
            else:
                pairs = _by_position(scope, cursor, opener, box, marks)
            del box
            if options.length is not None and scope.only_for is None and not scope.leaves_out:
                pairs = _of_length(pairs, cursor, options.length, scope.meter.name)
            yield from pairs

    def describe() -> str:
        if options.own_state:
            return "source(own_state=True)"
        length = opener.length()
        return "source" if length is None else f"source(length={length})"

    def check() -> None:
        if options.length is not None and opener.length() not in (None, options.length):
            raise ValueError(
                f"The source has {opener.length()} items, but length={options.length}. "
                "Leave length out."
            )

    def items_left(cursor: Cursor) -> float | None:
        length = opener.length() if options.length is None else options.length
        return None if length is None else length - items_from_source(cursor)

    name = options.name or f"source({name_of(given)})"
    order = Order(
        describe,
        "" if options.own_state else opener.unresumable,
        is_one_shot=opener.is_one_shot,
        is_permutable=opener.indexed,
        varies_by_epoch=options.takes_epoch,
    )
    indexed = opener.indexed and not options.own_state and options.wrap is None
    output = _known_of(given)._replace(items_left=items_left, indexed=indexed)
    return Stage(name, run, (), order, Execution(), output, check)


def adopted(stage: Stage[Any], name: str | None, has_options: bool) -> Stage[Any]:
    """Another pipeline's last stage, as a source."""
    if has_options:
        raise ValueError(
            "length, own_state and relay_epoch are for a pipeline's first source, and this one is "
            "a Pipeline. Pass them where that was made."
        )
    return dataclasses.replace(stage, name=name) if name else stage


def _known_of(given: object) -> Output:
    """The traits of a source. A `Stream` knows how its batches are split among the hosts."""
    reader = reader_of(given)
    if reader is None:
        return Output(lists=pytorch.lists_in_batches(given))
    return Output(
        batch_axis=reader.output.batch_axis, share=reader.output.share, lists=reader.output.lists
    )


def _by_position(
    scope: Scope, cursor: Cursor, opener: SourceOpener, box: list[Any], marks: Marks
) -> Pairs[Any]:
    """One epoch of a source that resumes by its position. Indexed data jumps there."""
    counter = generators.Counter(scope, cursor, marks)
    indexed = iterating.is_indexed(box[0])
    in_memory = type(box[0]) in IN_MEMORY
    fingerprinted = not opener.unresumable and type(box[0]) is not range
    if indexed and not in_memory:
        # A dataset that was given as it is has one order. A factory may shuffle it each time.
        fingerprinted = opener.is_factory and not scope.place.nesting
    if scope.leaves_out:
        counter.done = min(scope.leaves_out, len(box[0]))
    read_in_any_case = ITEMS_FINGERPRINTED if fingerprinted and not in_memory else 0
    jumps = indexed and (scope.only_for or scope.shuffles or counter.done > read_in_any_case)
    if fingerprinted and (jumps or in_memory):
        for item in iterating.by_index(box[0], range(min(ITEMS_FINGERPRINTED, len(box[0])))):
            counter.first.add(item)
    if jumps:
        total = len(box[0])
        if counter.done > total:
            raise generators.ends_early(counter.done, total)
        if scope.only_for is not None and in_memory:
            log_whole_sequence(scope, epoch_of(cursor), box[0])
        positions, counts = own_positions(counter.done, total, scope.only_for)
        items = iterating.by_index(box[0], shuffled_indices(positions, total, scope.shuffles))
        items = items if opener.is_stable(scope, box[0]) else owned(scope, items)
        return zip(items, counter.cursors(counts))
    items, loan = opener.open(scope, box)
    reader = None if opener.unresumable else reader_of(box[0])
    # A stream that has run before counts epochs of its own, so its positions differ on resume.
    if reader is not None and reader.position.cursor == start_of(0):
        inner = InnerStream(scope, counter.first.cursor, reader.position)
        items, counter.finish = inner.checked(items), inner.marked
    elif reader is not None and not opener.takes_epoch:
        scope.context.obstacle = _OWN_EPOCHS
        if counter.done:
            scope.context.check_resumable()
    return counter.pairs(items, loan, fingerprinted and not in_memory)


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
