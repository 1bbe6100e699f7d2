"""Reads several pipelines in step, or one after another."""

import itertools
from collections.abc import Sequence
from typing import Any

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ONE_AT_A_TIME, Execution, combined, joined, resumable
from prefetch._state.cursor import Cursor, Pair, Pairs, epoch_of, pop, start_of
from prefetch._state.history import PassLog


def zipped(inputs: Sequence[Stage[Any]], strict: bool) -> Stage[tuple[Any, ...]]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[tuple[Any, ...]]:
        shifts = [scope.shift_of(which) for which in range(len(inputs))]
        starts = [start_of(epoch_of(cursor) + shift) for shift in shifts]
        _, cursors = pop(cursor, starts)
        return tuples([scope.open(each, which) for which, each in enumerate(cursors)], shifts)

    def tuples(opened: list[Pairs[Any]], shifts: list[int]) -> Pairs[tuple[Any, ...]]:
        while True:
            pairs: list[Pair[Any]] = []
            for each in opened:
                pair = next(each, None)
                if pair is None:
                    if strict:
                        _check_all_end(opened, len(pairs))
                    return
                pairs.append(pair)
            items, cursors = zip(*pairs)
            epoch = max(epoch_of(after) - shift for after, shift in zip(cursors, shifts))
            yield items, (epoch, cursors)

    def length() -> float | None:
        lengths = [stage.output.length() for stage in inputs]
        return None if strict and len(set(lengths)) > 1 else combined(min, lengths)

    def items_left(cursor: Cursor) -> float | None:
        return combined(min, map(Stage.items_left, inputs, pop(cursor, ())[1]))

    order = resumable(f"zip({len(inputs)} inputs)", items_left=items_left)
    output = joined([stage.output for stage in inputs], length)
    return Stage("zip", run, tuple(inputs), order, Execution(), output)


def concat(inputs: Sequence[Stage[Any]]) -> Stage[Any]:
    """Each try at an input is one step of its log, so that a replay finds each end where it was."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        cursor, log = scope.log(cursor)
        epoch = epoch_of(cursor)
        _, entry = pop(cursor, (epoch, 0, start_of(epoch + scope.shift_of(0))))
        first_epoch, which, inner = entry
        return items(scope, log, scope.open(inner, which), which, first_epoch, epoch)

    def items(
        scope: Scope, log: PassLog, pairs: Pairs[Any], which: int, first_epoch: int, epoch: int
    ) -> Pairs[Any]:
        for step in itertools.count(log.first):
            pair = None if step in log.recalled else next(pairs, None)
            if pair is not None:
                item, after = pair
                epoch = max(epoch, epoch_of(after) - scope.shift_of(which))
                yield item, log.marked((epoch, (first_epoch, which, after)), step + 1)
                continue
            which += 1
            if which == len(inputs):
                return
            log.note(step)
            pairs = scope.open(start_of(first_epoch + scope.shift_of(which)), which)

    def length() -> float | None:
        return combined(sum, (stage.output.length() for stage in inputs))

    def items_left(cursor: Cursor) -> float | None:
        _, (_, which, inner) = pop(cursor, None)
        later = [stage.output.length() for stage in inputs[which + 1 :]]
        return combined(sum, [inputs[which].items_left(inner), *later])

    order = resumable(f"concat({len(inputs)} inputs)", items_left=items_left, drifts=True)
    output = joined([stage.output for stage in inputs], length)
    return Stage("concat", run, tuple(inputs), order, ONE_AT_A_TIME, output)


def _check_all_end(opened: list[Pairs[Any]], ended: int) -> None:
    """Input `ended` is the first to have no more. Any before it have just given an item."""
    for which, pairs in enumerate(opened):
        if which < ended or next(pairs, None) is not None:
            raise ValueError(
                f"Input {ended} of zip has ended, but input {which} has more items. Give them one "
                "length, or pass strict=False to end with the shortest."
            )
