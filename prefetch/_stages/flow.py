"""Stages that decide when items move, and leave the items alone."""

import dataclasses
import itertools
from typing import TypeVar

from prefetch._core.cursor import Cursor, Pairs, epoch_of, is_start, pop, start_of
from prefetch._core.traits import ENDLESS, HARMLESS, PASSES_CURSORS_ON, resumable
from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._stages.holding import watched

T = TypeVar("T")

# One empty pass may be a random filter's doing. This many in a row are not.
_MOST_EMPTY_PASSES = 1000


def buffer(
    upstream: Stage[T], name: str, size: int, timeout: float | None, thread_name: str | None = None
) -> Stage[T]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        channel: Channel[T] = Channel(scope, size, timeout)
        return channel.feed(watched(scope, scope.open(cursor)), thread_name)

    execution = dataclasses.replace(HARMLESS, buffer=size)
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
    return upstream.then(f"take({n})", run, order=order, execution=HARMLESS, output=output)


def repeat(upstream: Stage[T], epochs: int | None) -> Stage[T]:
    count = ENDLESS if epochs is None else epochs
    single_pass = any(stage.order.single_pass for stage in upstream.walk())

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        cursor, done = pop(cursor, 0)
        if done >= count:
            return iter(())
        return passes(scope, scope.open(cursor), cursor, done)

    def passes(scope: Scope, pairs: Pairs[T], cursor: Cursor, first: int) -> Pairs[T]:
        earlier_stages = list(scope.meter.inputs[0].walk())
        empty_passes = 0
        read_before = 0
        for done in itertools.count(first):
            for item, cursor in pairs:
                yield item, (*cursor, done)
            if done + 1 >= count:
                return
            read = sum(meter.items for meter in earlier_stages)
            empty_passes = empty_passes + 1 if is_start(cursor) else 0
            if empty_passes and scope.run.from_format_1 and (count == ENDLESS or done == 0):
                return
            if empty_passes and gives_up(scope, empty_passes, filtered=read > read_before):
                return
            read_before = read
            cursor = start_of(epoch_of(cursor) + 1)
            pairs = scope.open(cursor)

    def gives_up(scope: Scope, empty_passes: int, filtered: bool) -> bool:
        if single_pass or upstream.output.length() == 0:
            return True
        if not filtered:  # The source itself is empty, which is how it ends an endless repeat.
            return count == ENDLESS or empty_passes >= _MOST_EMPTY_PASSES
        if empty_passes >= _MOST_EMPTY_PASSES:
            scope.run.warn_once(
                "empty",
                f"{scope.meter.name} ends here: its source has items, but none has got through in "
                f"{empty_passes} passes. Check the filters, and that the data fills a batch.",
            )
        return empty_passes >= _MOST_EMPTY_PASSES

    def length(once: float) -> float:
        return once * count if once and count else 0

    name = "repeat" if epochs is None else f"repeat({epochs})"
    output = dataclasses.replace(upstream.output, indexed=False, repeats=count)
    output = output.counted(upstream.output, length)
    order = resumable("repeat", count=count)
    return upstream.then(name, run, order=order, execution=HARMLESS, output=output)
