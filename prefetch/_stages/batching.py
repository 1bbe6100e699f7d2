"""Stages that gather examples into batches and batches into stacks, and `unbatch`."""

import collections
import copy
import itertools
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from prefetch._batch import foreign, leaves, marks, tree
from prefetch._batch.batcher import Batcher
from prefetch._batch.collate import Collate, for_bucket
from prefetch._batch.host_fields import is_list_of_fields
from prefetch._batch.ownership import snapshot
from prefetch._batch.stacking import stack_batches
from prefetch._interop import lazy_jax, pytorch
from prefetch._memory.memory import Memory
from prefetch._memory.pieces import StackMemory
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Runner, Stage, name_of
from prefetch._runtime.traits import ENDLESS, Lists, Output, resumable, size_setting
from prefetch._stages.holding import Held, ReplayWindow, replaying
from prefetch._state.cursor import Cursor, Pair, Pairs
from prefetch._state.history import EpochLog
from prefetch._types import Batch, Path

T = TypeVar("T")

_MAX_WAIT = 10_000  # Examples that may pass before `bucket` emits a short batch.


class Group(NamedTuple, Generic[T]):
    """`size` items, or fewer at the end of the input."""

    items: list[T]
    size: int


def open_groups(
    scope: Scope, cursor: Cursor, drop_last: bool, memory: Memory | None = None
) -> Pairs[Group[T]]:
    """The stage's input, in groups of the stage's size."""
    cursor, log = scope.log(cursor)
    pairs = scope.open(cursor, memory=memory)
    return (
        (Group([item for item, _ in group.items], group.size), log.marked(group.items[-1][1], read))
        for group, read in groups(pairs, log, log.first, drop_last)
    )


def groups(
    items: Iterator[T], log: EpochLog, read: int, drop_last: bool
) -> Iterator[tuple[Group[T], int]]:
    """Yields each group with the count of items read. A replay repeats the short groups."""
    earlier_ends = sorted(last + 1 for last in log.recalled)
    while True:
        size, _ = log.setting_at(read)
        wanted = size
        next_end = bisect_left(earlier_ends, read + 1)
        if next_end < len(earlier_ends):
            wanted = min(size, earlier_ends[next_end] - read)
        group = list(itertools.islice(items, min(wanted, sys.maxsize)))
        read += len(group)
        if len(group) == wanted:
            yield Group(group, size), read
            continue
        if group and not drop_last:
            log.note(read - 1)
            yield Group(group, size), read
        return


def group_count(items: float, size: int, drop_last: bool) -> float:
    if items == ENDLESS:
        return ENDLESS
    return items // size if drop_last else -(-items // size)


def _batch_of(examples: list[Any], size: int, batcher: Batcher, scope: Scope) -> Batch:
    """The user's collator may reuse a buffer."""
    memory = scope.memory.for_next_batch()
    box = [batcher(examples, size, memory)]
    is_ours = batcher.fresh or batcher.collate_fn is list
    return snapshot(box, memory) if scope.place.held and not is_ours else box[0]


def batch(upstream: Stage[Any], size: int, batcher: Batcher) -> Stage[Batch]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        groups: Pairs[Group[Any]] = open_groups(scope, cursor, batcher.drop_last)
        return ((_batch_of(*group, batcher, scope), after) for group, after in groups)

    output = collated(upstream.output, batcher)
    return _grouping(upstream, "batch", size, batcher.drop_last, run, output)


def stack(upstream: Stage[Batch], n: int, drop_last: bool) -> Stage[Batch]:
    masks = (upstream.output.masks, upstream.output.mapped)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        side_by_side = StackMemory(scope.memory, n) if scope.memory.feeds_device else None
        groups: Pairs[Group[Batch]] = open_groups(scope, cursor, drop_last, side_by_side)
        return ((stack_batches(*group, *masks, scope.memory), after) for group, after in groups)

    axis = upstream.output.batch_axis + 1
    output = upstream.output.regrouped()._replace(fresh=True, batch_axis=axis)
    return _grouping(upstream, "stack", n, drop_last, run, output)


def _grouping(
    upstream: Stage[Any], kind: str, size: int, drop_last: bool, run: Runner[Batch], output: Output
) -> Stage[Batch]:
    """A stage whose `run` gives one item for each group of `size`."""
    count = partial(group_count, size=size, drop_last=drop_last)
    order = resumable(f"{kind}(drop_last={drop_last})", setting=size_setting("its size", size))
    output = output._replace(items_left=partial(upstream.items_left, count=count))
    return upstream.then(f"{kind}({size})", run, order=order, output=output)


def bucket(
    upstream: Stage[T],
    length_fn: Callable[[T], int],
    sizes: tuple[int, ...],
    batch_sizes: tuple[int, ...],
    batcher: Batcher,
) -> Stage[Batch]:
    max_wait = max(_MAX_WAIT, 4 * sum(batch_sizes))
    batchers = [copy.copy(batcher) for _ in sizes]
    if isinstance(batcher.collate_fn, Collate):
        for each, size in zip(batchers, sizes):
            each.collate_fn = for_bucket(batcher.collate_fn, size)

    def batches(window: ReplayWindow[T]) -> Pairs[Batch]:
        # Each open bucket's first item and its examples, the oldest bucket first.
        buckets: collections.OrderedDict[int, tuple[Held[T], list[T]]] = collections.OrderedDict()
        firsts_at_save = dict(window.stage_state or ())

        def emit(which: int) -> Pair[Batch]:
            _, examples = buckets.pop(which)
            oldest = next((first for first, _ in buckets.values()), None)
            firsts = tuple((each, first[0]) for each, (first, _) in buckets.items())
            made = _batch_of(examples, batch_sizes[which], batchers[which], window.scope)
            return made, window.cursor(oldest, firsts)

        for segment in window.segments():
            for held in segment:
                index, _, example = held
                which = bucket_of(example, index)
                if index >= firsts_at_save.get(which, window.read_at_save):
                    _, examples = buckets.setdefault(which, (held, []))
                    examples.append(example)
                    if len(examples) == batch_sizes[which]:
                        yield emit(which)
                if buckets:
                    which, (first, _) = next(iter(buckets.items()))
                    if index - first[0] >= max_wait:
                        yield emit(which)
            while buckets and not batcher.drop_last:
                yield emit(next(iter(buckets)))

    def bucket_of(example: T, index: int) -> int:
        length = length_fn(example)
        if length > sizes[-1]:
            raise ValueError(
                f"Example {index} has length {length}, but the largest of bucket's sizes is "
                f"{sizes[-1]}. Add a larger size, or cut or filter the examples first."
            )
        return bisect_left(sizes, length)

    description = f"bucket({list(sizes)}, {list(batch_sizes)}, drop_last={batcher.drop_last})"
    output = collated(upstream.output, batcher)
    return replaying(upstream, f"bucket({name_of(length_fn)})", batches, description, output)


def collated(examples: Output, batcher: Batcher) -> Output:
    """The traits of the batches that `batcher` makes from those examples."""
    output = examples.regrouped() if batcher.fresh else examples.remade()
    marked = output.masked(batcher.mask_key) if batcher.pad_last else output
    return marked._replace(
        fresh=batcher.fresh,
        mapped=output.mapped and bool(examples.masks),
        lists="fields" if pytorch.is_default_collate(batcher.collate_fn) else "rows",
        batch_axis=0,
    )


def unbatch(upstream: Stage[Batch]) -> Stage[Any]:
    def examples(window: ReplayWindow[Batch]) -> Pairs[Any]:
        given = window.stage_state or 0
        for segment in window.segments():
            for held in segment:
                total, rows = _rows_of(held[2], upstream.output.lists)
                for count, row in enumerate(itertools.islice(rows, given, None), given + 1):
                    yield row, window.cursor(held if count < total else None, count)
                given = 0

    axis = max(0, upstream.output.batch_axis - 1)
    output = upstream.output.regrouped()._replace(batch_axis=axis, lists="rows")
    return replaying(upstream, "unbatch", examples, "unbatch", output, holds=False)


def _rows_of(batch: Batch, lists: Lists) -> tuple[int, Iterator[Any]]:
    fields, build = tree.flatten(batch, partial(_is_column, lists), for_jax=True)
    columns = {path: _column(value, path) for path, value in fields.items()}
    total = _common_length({path: len(each) for path, each in columns.items() if each is not None})
    parts: list[Iterable[Any]] = [
        itertools.repeat(value, total) if columns[path] is None else columns[path]
        for path, value in fields.items()
    ]
    return total, map(build, map(iter, zip(*parts)))


def _is_column(lists: Lists, value: object) -> bool:
    if type(value) is tuple:  # As `zip(*rows)` and torch's collator give.
        return bool(value) and all(isinstance(x, (*leaves.TEXT, *leaves.NUMBERS)) for x in value)
    if type(value) is not list:
        return isinstance(value, list) or leaves.is_leaf(value)
    if lists == "fields":  # torch leaves only strings in a list of rows.
        return all(isinstance(x, leaves.TEXT) for x in value)
    if is_list_of_fields(value):
        return False
    if lists == "either" and any(getattr(x, "shape", ()) for x in value):
        raise ValueError(
            "unbatch cannot tell whether a list of arrays holds fields or examples, since your "
            "code has made it from a torch loader's data. Make the fields a tuple, as with "
            ".map(tuple).unbatch(). For a list of examples, use .flat_map(list)."
        )
    return True


def _column(value: Any, path: Path) -> Any:
    """None for a field that has no rows."""
    mark = marks.of(value)
    if leaves.is_joined(value) or mark.is_joined:
        raise ValueError(
            f"{tree.describe(path)} was joined by Concat, so its rows are not examples. "
            "Put unbatch before it is collated, or use Pad."
        )
    if isinstance(value, Sequence):
        return None if isinstance(value, leaves.TEXT) else value
    if not (isinstance(value, np.ndarray) or lazy_jax.is_array(value) or pytorch.is_tensor(value)):
        if not hasattr(value, "__array__"):
            return None
        array = foreign.to_numpy(value, path)
        value = np.asarray(value if array is None else array)
    if not value.ndim:
        return None
    if mark.lists:
        mark = mark._replace(lists=mark.lists[1:])
    if mark == marks.UNMARKED:
        return value
    # With `...`, a row is an array even if it has no axes. A NumPy scalar cannot have a mark.
    return [marks.put(value[i, ...], mark) for i in range(len(value))]


def _common_length(lengths: dict[Path, int]) -> int:
    if not lengths:
        raise ValueError("unbatch has a batch with no list or array. Put it after batch().")
    (first, total), *others = lengths.items()
    for path, length in others:
        if length != total:
            raise ValueError(
                f"{tree.describe(path)} has {length} rows, but {tree.describe(first)} has {total}. "
                "Give every field one row per example, or take the others out before unbatch."
            )
    return total
