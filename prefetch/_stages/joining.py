"""Reads several pipelines: `zip` in step, `concat` one after another, `from_shards` in turn."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from prefetch._devices.hosts import Hosts, Share
from prefetch._runtime.scope import Place, Scope, StreamContext
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ONE_AT_A_TIME, Execution, Setting, combined, joined, resumable
from prefetch._state.cursor import Cursor, Pairs, SharedTuple, epoch_of, expanded, pop, start_of
from prefetch._state.document import by_shard
from prefetch._state.history import EpochLog

T = TypeVar("T")

# A shard's index, how many items it has given, and its cursor.
_Progress = tuple[int, int, Cursor]


def zipped(inputs: Sequence[Stage[Any]], strict: bool) -> Stage[tuple[Any, ...]]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[tuple[Any, ...]]:
        shifts = [scope.shift_of(which) for which in range(len(inputs))]
        starts = [start_of(epoch_of(cursor) + shift) for shift in shifts]
        _, cursors = pop(cursor, starts)
        return tuples([scope.open(each, which) for which, each in enumerate(cursors)], shifts)

    def tuples(opened: list[Pairs[Any]], shifts: list[int]) -> Pairs[tuple[Any, ...]]:
        # The list stops short at the first input that has ended.
        while len(pairs := list(map(next, opened))) == len(opened):
            items, cursors = zip(*pairs)
            epoch = max(epoch_of(after) - shift for after, shift in zip(cursors, shifts))
            yield items, (epoch, cursors)
        ended = len(pairs)
        for which, rest in enumerate(opened if strict else ()):
            if which < ended or next(rest, None) is not None:
                raise ValueError(
                    f"Input {ended} of zip has ended, but input {which} has more items. Give them "
                    "one length, or pass strict=False to end with the shortest."
                )

    def items_left(cursor: Cursor) -> float | None:
        _, cursors = pop(cursor, [cursor] * len(inputs))
        counts = list(map(Stage.items_left, inputs, cursors))
        return None if strict and len(set(counts)) > 1 else combined(min, counts)

    order = resumable(f"zip({len(inputs)} inputs)")
    output = joined([stage.output for stage in inputs], items_left)
    return Stage("zip", run, tuple(inputs), order, Execution(), output)


def concat(inputs: Sequence[Stage[Any]]) -> Stage[Any]:
    """Logs the step at which each input ended, so that a replay ends each at the same item."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        cursor, log = scope.log(cursor)
        epoch = epoch_of(cursor)
        _, entry = pop(cursor, (epoch, 0, start_of(epoch + scope.shift_of(0))))
        first_epoch, which, inner = entry
        return items(scope, log, scope.open(inner, which), which, first_epoch, epoch)

    def items(
        scope: Scope, log: EpochLog, pairs: Pairs[Any], which: int, first_epoch: int, epoch: int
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

    def items_left(cursor: Cursor) -> float | None:
        _, (_, which, inner) = pop(cursor, (0, 0, cursor))
        later = [stage.output.length() for stage in inputs[which + 1 :]]
        return combined(sum, [inputs[which].items_left(inner), *later])

    order = resumable(f"concat({len(inputs)} inputs)", drifts=True)
    output = joined([stage.output for stage in inputs], items_left)
    return Stage("concat", run, tuple(inputs), order, ONE_AT_A_TIME, output)


def own_shards(num_shards: int, hosts: Hosts | None) -> range:
    index, count = (0, 1) if hosts is None else (hosts.index, hosts.count)
    if num_shards % count:
        raise ValueError(
            f"{count} hosts cannot share num_shards={num_shards} equally. Use a number of hosts "
            "that divides it. A new training job may pick any multiple of its hosts, such as "
            f"{-(-num_shards // count) * count}."
        )
    return range(index * num_shards // count, (index + 1) * num_shards // count)


def from_shards(inputs: Mapping[int, Stage[T]], num_shards: int, hosts: Hosts | None) -> Stage[T]:
    """`inputs` are this host's shards, by index."""
    stages = tuple(inputs.values())

    def progress_at(cursor: Cursor, shifts: Iterable[int]) -> list[_Progress]:
        _, (_, _, entries) = pop(cursor, by_shard(()))
        saved = {entry[0]: entry for entry in expanded(entries)}
        starts = [start_of(epoch_of(cursor) + shift) for shift in shifts]
        return [saved.get(index, (index, 0, start)) for index, start in zip(inputs, starts)]

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        shifts = [scope.shift_of(which) for which in range(len(stages))]
        progress = progress_at(cursor, shifts)
        opened = {which: scope.open(at, which) for which, (_, _, at) in enumerate(progress)}
        return _in_turn(opened, SharedTuple(progress), epoch_of(cursor), shifts)

    def items_left(cursor: Cursor) -> float | None:
        cursors = (at for _, _, at in progress_at(cursor, [0] * len(stages)))
        return combined(sum, map(Stage.items_left, stages, cursors))

    def check_change(saved: tuple[Any, ...], change: str, _: StreamContext, place: Place) -> None:
        if not set(setting[2]) <= set(saved[2]):
            raise ValueError(
                f"The state has the positions of shards {_text(saved)}, but this host reads "
                f"{_text(setting)}. Save prefetch.gather_state(stream), which has every host's."
            )
        if place.replayed:
            raise ValueError(
                "A stage after from_shards holds items, which ties the state to its number of "
                "hosts. Move that stage, such as shuffle or pack, into the build function."
            )

    setting = by_shard(tuple((index,) for index in inputs))
    order = resumable(
        f"from_shards({num_shards})",
        setting=Setting("its shards", lambda: setting, _text, check_change, is_host=True),
        input_names=tuple(f"shard {index}" for index in inputs),
    )
    outputs = [stage.output for stage in stages]
    output = joined(outputs, items_left)
    is_exact = all(each.share is None or each.share.exact for each in outputs)
    share = Share(hosts, is_exact) if hosts is not None and hosts.count > 1 else None
    output = output._replace(share=share, split_by_host=share is not None)
    execution = Execution(holds=False, hosts="all" if hosts is None else "own")
    return Stage("from_shards", run, stages, order, execution, output)


def _in_turn(
    opened: dict[int, Pairs[T]], progress: SharedTuple, epoch: int, shifts: list[int]
) -> Pairs[T]:
    """The turn follows from the shards' own counts, so it needs no state of the host's."""
    while opened:
        fewest = min(progress.entries[which][1] for which in opened)
        for which, pairs in list(opened.items()):
            index, count, _ = progress.entries[which]
            if count > fewest:
                continue
            pair = next(pairs, None)
            if pair is None:
                del opened[which]
                continue
            item, after = pair
            epoch = max(epoch, epoch_of(after) - shifts[which])
            yield item, (epoch, by_shard(progress.with_entry(which, (index, count + 1, after))))


def _text(setting: tuple[Any, ...]) -> str:
    return f"{setting[2][0][0]} to {setting[2][-1][0]}"
