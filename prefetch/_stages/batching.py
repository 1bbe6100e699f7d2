"""Stages that gather examples into batches."""

import collections
import itertools
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from prefetch import _checks
from prefetch._batch.collate import Collate
from prefetch._batch.padding import add_mask
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import ENDLESS, Cursor, Pairs, Stage, name_of
from prefetch._stages.holding import Trail, open_to_hold

_LOOK_BACK = 10_000


class Batcher:
    """The options that `batch`, `bucket` and `DataLoader` share."""

    def __init__(
        self, collate_fn: Any, drop_last: bool, pad_last: bool, mask_key: Hashable = None
    ) -> None:
        _checks.function("collate_fn", collate_fn, optional=True)
        if drop_last and pad_last:
            raise ValueError("Pass drop_last=True or pad_last=True, not both.")
        if mask_key is not None and not pad_last:
            raise ValueError("mask_key has no effect without pad_last=True. Pass that too.")
        self.collate = Collate() if collate_fn is None else collate_fn
        self.drop_last, self.pad_last, self.mask_key = bool(drop_last), bool(pad_last), mask_key
        self.masks = (mask_key,) if pad_last else ()

    def __call__(self, examples: list[Any], size: int) -> Any:
        rows = len(examples)
        filler = examples[-1:] * (size - rows) if self.pad_last else []
        return self.mask(self.collate(examples + filler), np.arange(size) < rows)

    @property
    def fresh(self) -> bool:
        """Whether every array in a batch is a new one."""
        return type(self.collate) is Collate

    def mask(self, batch: Any, real: np.ndarray[Any, Any]) -> Any:
        return add_mask(batch, real, self.mask_key) if self.pad_last else batch

    def count(self, examples: float, size: int) -> float:
        """How many batches that many examples make."""
        if examples == ENDLESS:
            return ENDLESS
        return examples // size if self.drop_last else -(-examples // size)


def batch(upstream: Stage, size: int, batcher: Batcher) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        return (
            (batcher([item for item, _ in group], size), group[-1][1])
            for group in groups(open_to_hold(scope, cursor), size, batcher.drop_last)
        )

    return upstream.then(
        f"batch({size})",
        run,
        length=lambda n: batcher.count(n, size),
        order=f"batch({size}, drop_last={batcher.drop_last})",
        masks=batcher.masks,
        fresh=batcher.fresh,
    )


def groups(items: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    while len(group := list(itertools.islice(items, size))) == size:
        yield group
    if group and not drop_last:
        yield group


def bucket(
    upstream: Stage,
    length_fn: Callable[[Any], int],
    sizes: tuple[int, ...],
    batch_sizes: tuple[int, ...],
    batcher: Batcher,
) -> Stage:
    look_back = max(_LOOK_BACK, 4 * sum(batch_sizes))

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        return batches(Trail(scope, cursor))

    def batches(trail: Trail) -> Pairs:
        # Each open bucket's first index and examples, the oldest bucket first.
        held: collections.OrderedDict[int, tuple[int, list[Any]]] = collections.OrderedDict()
        firsts = dict(trail.note or ())

        def emit(which: int) -> tuple[Any, Cursor]:
            _, examples = held.pop(which)
            note = tuple((each, first) for each, (first, _) in held.items())
            after = trail.cursor(note[0][1] if note else trail.read, note)
            return batcher(examples, batch_sizes[which]), after

        for index, example in trail:
            which = size_of(example, index)
            if index >= firsts.get(which, trail.seen):
                examples = held.setdefault(which, (index, []))[1]
                examples.append(example)
                if len(examples) == batch_sizes[which]:
                    yield emit(which)
            if held and index - held[oldest := next(iter(held))][0] >= look_back:
                yield emit(oldest)
        while held and not batcher.drop_last:
            yield emit(next(iter(held)))

    def size_of(example: Any, index: int) -> int:
        length = length_fn(example)
        if length > sizes[-1]:
            raise ValueError(
                f"Example {index} has length {length}, but the largest of bucket's sizes is "
                f"{sizes[-1]}. Add a larger size, or cut or filter the examples first."
            )
        return bisect_left(sizes, length)

    order = f"bucket({list(sizes)}, {list(batch_sizes)}, drop_last={batcher.drop_last})"
    name = f"bucket({name_of(length_fn)})"
    return upstream.then(
        name, run, length=None, order=order, masks=batcher.masks, fresh=batcher.fresh
    )
