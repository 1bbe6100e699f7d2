"""Reads a generator, or any other iterator: owns its items, counts them, and closes it.

This is all that `py_prefetch` needs for a generator. `sources.py` adds what datasets need.
"""

import contextlib
import dataclasses
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

from absl import logging

from prefetch._batch.ownership import deep_copy, snapshot
from prefetch._errors import ResumeError
from prefetch._runtime import sharing
from prefetch._runtime.leftovers import Loan
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import PASSES_CURSORS_ON, Execution, Order
from prefetch._stages.holding import owned
from prefetch._stages.replay_checks import ITEMS_FINGERPRINTED, FirstItems
from prefetch._state.cursor import Cursor, Pairs, epoch_of, pop
from prefetch._state.default_seeds import FunctionCall
from prefetch._state.history import Mark

ONE_SHOT = (
    "its source is a one-shot iterator, which cannot be read again from its start. "
    "Build it in a factory: Pipeline(lambda: ...)"
)
_END = object()


def is_generator(given: object) -> bool:
    """Whether it is a generator, or a function that is sure to return one."""
    return inspect.isgenerator(given) or inspect.isgeneratorfunction(given)


def source(given: Any) -> Stage[Any]:
    """The source stage of a single stream over a generator, or over a generator function."""
    is_function = callable(given)
    box = [given]  # The stage must not keep a generator alive.

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        alone = sharing.in_use(scope, box[0]) if is_function else contextlib.nullcontext()
        with alone, FunctionCall(scope.context.rules, restarts=is_function):
            opened = [box[0]() if is_function else box.pop()]
            items, loan = open_iterator(scope, opened, is_borrowed=not is_function)
            yield from Counter(scope, cursor).pairs(items, loan, fingerprinted=is_function)

    order = Order("source", "" if is_function else ONE_SHOT, is_one_shot=not is_function)
    return Stage(f"source({name_of(given)})", run, (), order)


def with_copy(stage: Stage[Any], copy: bool | None) -> Stage[Any]:
    """Applies the user's `copy=` to a source."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        return ((snapshot([deep_copy(item)]), after) for item, after in scope.open(cursor))

    if copy is None:
        return stage
    if not copy:
        return dataclasses.replace(stage, output=stage.output._replace(promised=True))
    execution = Execution(holds=False, copies=True, one_for_one=True)
    return stage.then(
        "copy", run, order=PASSES_CURSORS_ON, execution=execution, output=stage.output
    )


def open_iterator(
    scope: Scope, box: list[Any], *, is_borrowed: bool, goes_on: bool = True, is_safe: bool = False
) -> tuple[Iterator[Any], Loan | None]:
    """The items of the iterator in `box`, and the account of them if another stream may follow.

    Args:
        is_borrowed: Whether the program may hold the iterator too.
        goes_on: Whether a new loop over it would go on where this one stops.
        is_safe: Whether its items need no snapshot.
    """
    loan = None
    if is_borrowed:
        borrowed = sharing.Borrowed(scope, box, _taker(scope, is_safe) if goes_on else None)
        iterator, loan = borrowed.items(), borrowed.loan
    else:
        iterator = box[0]
    if isinstance(iterator, types.GeneratorType):
        scope.on_close(partial(_close, iterator, scope.meter.name))
    return iterator if is_safe or loan else owned(scope, iterator), loan


def _taker(scope: Scope, is_safe: bool) -> Callable[[list[Any]], Any]:
    """An item that may be handed to another stream is held too, even if it is placed at once."""
    place = scope.place
    may_be_handed_on = place.one_for_one and place.read_ahead and not place.promised
    if is_safe or not (place.held or may_be_handed_on):
        return operator.itemgetter(0)
    memory = scope.memory
    memory.expect_ahead(place.read_ahead)
    return lambda box: snapshot(box, memory.for_next_batch())


def _close(generator: Generator[Any, Any, Any], name: str) -> None:
    """Close it explicitly: a captured stack frame can keep it alive."""
    try:
        generator.close()
    except Exception:
        logging.exception("prefetch: %s raised an error as it was being closed.", name)


class Counter:
    """Gives each item of one epoch its cursor, which is how many the source has given.

    Attributes:
        first: The fingerprint of the first items.
        done: How many items had been given when the state was saved.
        finish: Adds to each cursor, if set.
    """

    def __init__(self, scope: Scope, cursor: Cursor, marks: tuple[Mark, ...] = ()) -> None:
        self.first = FirstItems(scope, cursor)
        self.done: int = pop(self.first.cursor, 0)[1]
        self.finish: Callable[[Cursor], Cursor] | None = None
        self._epoch = epoch_of(cursor)
        self._scope = scope
        self._marks = marks

    def pairs(self, items: Iterator[Any], loan: Loan | None, fingerprinted: bool) -> Pairs[Any]:
        """Reads past the items that are done, and gives the rest."""
        return itertools.chain.from_iterable(self._parts(items, loan, fingerprinted))

    def cursors(self, counts: Iterator[int], loan: Loan | None = None) -> Iterator[Cursor]:
        marks: list[Iterator[Mark]] = list(map(itertools.repeat, self.first.marks + self._marks))
        if loan is not None and loan.kept is None:
            counts, again = itertools.tee(counts)
            marks.append(map(partial(Mark, loan.history, self._epoch), again))
        cursors = zip(itertools.repeat(self._epoch), counts, *marks)
        return cursors if self.finish is None else map(self.finish, cursors)

    def _parts(
        self, items: Iterator[Any], loan: Loan | None, fingerprinted: bool
    ) -> Iterator[Pairs[Any]]:
        """A pair at a time at first, and then all the rest with none of our code in between."""
        count = 0
        while fingerprinted and count < ITEMS_FINGERPRINTED:
            box = list(itertools.islice(items, 1))
            if not box:
                return skip(self._scope, iter(()), count, self.done)
            count += 1
            self.first.add(box[0])
            if count > self.done:
                yield iter([(box.pop(), next(self.cursors(iter([count]), loan)))])
            self._scope.check()
        skip(self._scope, items, count, self.done)
        # A zip does not pass `close` on to a generator, which the caller may still hold.
        yield zip(items, self.cursors(itertools.count(max(count, self.done) + 1), loan))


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
