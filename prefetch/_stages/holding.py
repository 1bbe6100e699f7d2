"""Notices an input that overwrites an item which a stage could still be holding."""

import itertools
from typing import TypeVar

from prefetch._batch import reuse
from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Pairs

T = TypeVar("T")


def watched(scope: Scope, pairs: Pairs[T]) -> Pairs[T]:
    """For a stage that asks for the next item before it is done with the last."""
    return itertools.chain(first_few(scope, pairs, scope.meter.inputs[0].name), pairs)


def first_few(scope: Scope, pairs: Pairs[T], giver: str) -> Pairs[T]:
    watcher = reuse.Watcher()
    for pair in itertools.islice(pairs, reuse.ITEMS_WATCHED):
        name = watcher.overwritten_by(pair[0])
        if name:
            scope.run.warn_once(
                "reuse",
                f"{giver} overwrote {name} while {scope.meter.name} could "
                "still be holding it, so earlier items will change. Pass copy=True to py_prefetch "
                "or Pipeline, or make a new array for each item.",
            )
        yield pair
        watcher.remember(pair[0])
