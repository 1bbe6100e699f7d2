"""Reads several pipelines in step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from prefetch._batch.masks import Zipped
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, joined, resumable
from prefetch._state.cursor import Cursor, Pair, Pairs, epoch_of, pop, start_of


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
        known = [n for n in lengths if n is not None]
        if len(known) < len(lengths) or (strict and len(set(known)) > 1):
            return None
        return min(known)

    order = resumable(f"zip({len(inputs)} inputs)")
    output = joined([stage.output for stage in inputs], length)
    if output.masks:
        masks = Zipped(tuple(stage.output.masks for stage in inputs))
        output = dataclasses.replace(output, masks=(masks,))
    return Stage("zip", run, tuple(inputs), order, Execution(), output)


def _check_all_end(opened: list[Pairs[Any]], ended: int) -> None:
    """Input `ended` is the first to have no more. Any before it have just given an item."""
    for which, pairs in enumerate(opened):
        if which < ended or next(pairs, None) is not None:
            raise ValueError(
                f"Input {ended} of zip has ended, but input {which} has more items. Give them one "
                "length, or pass strict=False to end with the shortest."
            )
