"""Stages that decide when items move, and leave the items alone."""

import dataclasses
from typing import TypeVar

from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import HANDS_ON_MEMORY, PASSES_CURSORS_ON, resumable
from prefetch._stages.holding import watched
from prefetch._state.cursor import Cursor, Pairs, pop

T = TypeVar("T")


def buffer(
    upstream: Stage[T], name: str, size: int, timeout: float | None, thread_name: str | None = None
) -> Stage[T]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        channel: Channel[T] = Channel(scope, size, timeout)
        return channel.feed(watched(scope, scope.open(cursor)), thread_name)

    execution = dataclasses.replace(HANDS_ON_MEMORY, buffer=size)
    return upstream.then(
        name, run, order=PASSES_CURSORS_ON, execution=execution, output=upstream.output
    )


def take(upstream: Stage[T], n: int) -> Stage[T]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        cursor, taken = pop(cursor, 0)
        if taken >= n:
            return iter(())
        # The range comes first, so that no item past the last is read.
        numbered = zip(range(taken + 1, n + 1), scope.open(cursor))
        return ((item, (*after, count)) for count, (item, after) in numbered)

    repeats = min(1, n, upstream.output.repeats)
    output = dataclasses.replace(upstream.output, indexed=False, repeats=repeats)
    output = output.counted(upstream.output, lambda length: min(length, n))
    order = resumable("take", count=n)
    return upstream.then(f"take({n})", run, order=order, execution=HANDS_ON_MEMORY, output=output)
