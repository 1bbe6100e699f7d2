"""Stages that decide when and how often items move, and leave the items alone."""

import itertools
from typing import Any, TypeVar

from prefetch._runtime.channel import Channel
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ENDLESS, HANDS_ON_MEMORY, resumable, unknown_length
from prefetch._state.cursor import Cursor, Pairs, epoch_of, is_start, pop, start_of

T = TypeVar("T")


# A random filter may leave one epoch empty, but not this many in a row.
_MOST_EMPTY_EPOCHS = 1000


def buffer(
    upstream: Stage[T], name: str, size: int, timeout: float | None, thread_name: str | None = None
) -> Stage[T]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        channel: Channel[T] = Channel(scope, size, timeout)
        return channel.feed(scope.open(cursor), thread_name)

    execution = HANDS_ON_MEMORY._replace(buffer=size, one_for_one=True)
    order = resumable("", per_item=True)
    return upstream.then(name, run, order=order, execution=execution, output=upstream.output)


def take(upstream: Stage[T], n: int) -> Stage[T]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        cursor, taken = pop(cursor, 0)
        taken += scope.leaves_out  # A later `skip` jumps, and the input is told of that too.
        if taken >= n:
            return iter(())
        # The range comes first, so that no item past the last is read.
        numbered = zip(range(taken + 1, n + 1), scope.open(cursor))
        return ((item, (*after, count)) for count, (item, after) in numbered)

    def items_left(cursor: Cursor) -> float | None:
        cursor, taken = pop(cursor, 0)
        return upstream.items_left(cursor, lambda left: max(0, min(left, n - taken)))

    repeats = min(1, n, upstream.output.repeats)
    output = upstream.output._replace(items_left=items_left, indexed=False, repeats=repeats)
    order = resumable("take", count=n)
    return upstream.then(f"take({n})", run, order=order, execution=HANDS_ON_MEMORY, output=output)


def skip(upstream: Stage[T], n: int) -> Stage[T]:
    """Needs no cursor entry: every cursor but a start already lies past the skipped items."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        scope.shuffles = tuple(x._replace(first=x.first + n) for x in scope.shuffles)
        if not is_start(cursor):
            return scope.open(cursor)
        if can_jump or (scope.context.rules < 3 and upstream.output.indexed and has_length):
            return scope.open(cursor, leaves_out=n)
        return itertools.islice(scope.open(cursor), n, None)

    def items_left(cursor: Cursor) -> float | None:
        return upstream.items_left(cursor, lambda left: max(0, left - n * is_start(cursor)))

    can_jump = _can_jump(upstream)
    has_length = upstream.output.items_left is not unknown_length
    name = f"skip({n})"
    is_indexed = can_jump and upstream.output.indexed
    output = upstream.output._replace(items_left=items_left, indexed=is_indexed)
    return upstream.then(name, run, order=resumable(name), execution=HANDS_ON_MEMORY, output=output)


def _can_jump(stage: Stage[Any]) -> bool:
    """Whether `stage` can leave out exactly its first items, without making them."""
    if stage.order.skips:  # An error may move the n-th item.
        return False
    if stage.output.indexed:
        return all(map(_can_jump, stage.inputs))
    kind = stage.order.description
    if kind == "repeat":
        return stage.inputs[0].output.indexed and _can_jump(stage.inputs[0])
    is_slice = isinstance(kind, str) and kind.startswith(("take", "skip"))
    return (is_slice or stage.order.per_item) and _can_jump(stage.inputs[0])


def repeat(upstream: Stage[T], epochs: int | None) -> Stage[T]:
    count = ENDLESS if epochs is None else epochs

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        cursor, done = pop(cursor, 0)
        if done >= count:
            return iter(())
        to_skip, scope.leaves_out = scope.leaves_out, 0  # It counts across epochs.
        return loop(scope, scope.open(cursor, leaves_out=to_skip), cursor, done, to_skip)

    def loop(scope: Scope, pairs: Pairs[T], cursor: Cursor, first: int, to_skip: int) -> Pairs[T]:
        earlier_stages = list(scope.meter.inputs[0].walk())
        empty_epochs = items_read = 0
        for done in itertools.count(first):
            for item, cursor in pairs:
                yield item, (*cursor, done)
            if done + 1 >= count:
                return
            # An epoch that is skipped whole is still opened: `set_epoch` may change its length.
            skipped = to_skip and min(to_skip, int(upstream.output.length() or 0))
            to_skip -= skipped
            empty_epochs = empty_epochs + 1 if is_start(cursor) and not skipped else 0
            read_before, items_read = items_read, sum(meter.items for meter in earlier_stages)
            if empty_epochs and ends(scope, done, empty_epochs, items_read > read_before):
                return
            cursor = start_of(epoch_of(cursor) + 1)
            pairs = scope.open(cursor, leaves_out=to_skip)

    def ends(scope: Scope, done: int, empty_epochs: int, source_has_items: bool) -> bool:
        """Whether to stop after an epoch that gave nothing."""
        if scope.context.rules == 1 and (count == ENDLESS or done == 0):
            return True
        if upstream.output.length() == 0 or any(each.order.is_one_shot for each in upstream.walk()):
            return True
        if not source_has_items:  # An empty source is how an endless repeat ends.
            return count == ENDLESS or empty_epochs >= _MOST_EMPTY_EPOCHS
        if empty_epochs >= _MOST_EMPTY_EPOCHS:
            raise ValueError(
                f"The source has items, but none has reached {name} in {empty_epochs} epochs. "
                "Check the filters, and that the data fills a batch."
            )
        return False

    def items_left(cursor: Cursor) -> float | None:
        cursor, done = pop(cursor, 0)
        once = upstream.output.length()
        if not once or done >= count:
            return None if once is None else 0
        if is_start(cursor) or once == ENDLESS:
            return once * (count - int(done))
        return upstream.items_left(cursor, lambda left: left + (count - done - 1) * once)

    name = "repeat" if epochs is None else f"repeat({epochs})"
    output = upstream.output._replace(items_left=items_left, indexed=False, repeats=count)
    order = resumable("repeat", count=count, drifts=True)
    return upstream.then(name, run, order=order, execution=HANDS_ON_MEMORY, output=output)
