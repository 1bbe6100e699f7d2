"""Stages that decide when items move, and leave the items alone."""

import itertools

from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import ENDLESS, Cursor, Pairs, Stage, pop
from prefetch._stages.holding import open_to_hold


def buffer(
    upstream: Stage, name: str, size: int, timeout: float | None, thread_name: str | None = None
) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        return Channel(scope, size, timeout).feed(open_to_hold(scope, cursor), thread_name)

    return upstream.then(name, run, buffer=size, fresh=upstream.fresh)


def take(upstream: Stage, n: int) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        cursor, taken = pop(cursor, 0)
        # The range comes first, so that no item past the last is read.
        numbered = zip(range(taken + 1, n + 1), scope.open(cursor) if taken < n else ())
        return ((item, (*after, count)) for count, (item, after) in numbered)

    return upstream.then(
        f"take({n})", run, length=lambda length: min(length, n), order="take", fresh=upstream.fresh
    )


def repeat(upstream: Stage, epochs: int | None) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        cursor, done = pop(cursor, 0)
        wanted = epochs is None or done < epochs
        return passes(scope, scope.open(cursor) if wanted else iter(()), cursor, done)

    def passes(scope: Scope, pairs: Pairs, cursor: Cursor, first: int) -> Pairs:
        for done in itertools.count(first):
            for item, cursor in pairs:
                yield item, (*cursor, done)
            # Empty data would spin. One empty pass of a finite number may be a filter's doing.
            no_data = len(cursor) == 1 and (epochs is None or done == 0)
            if no_data or (epochs is not None and done + 1 >= epochs):
                return
            cursor = (cursor[0] + 1,)
            pairs = scope.open(cursor)

    def length(n: float) -> float:
        return 0 if n == 0 or epochs == 0 else n * (epochs or ENDLESS)

    name = "repeat" if epochs is None else f"repeat({epochs})"
    return upstream.then(name, run, length=length, order="repeat", fresh=upstream.fresh)
