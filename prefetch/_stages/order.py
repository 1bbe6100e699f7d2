"""Decides which records make up each of a `DataLoader`'s batches."""

import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch._devices.hosts import Hosts
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs, Stage, name_of, pop
from prefetch._stages import draws
from prefetch._stages.batching import Batcher, groups
from prefetch._stages.holding import open_to_hold
from prefetch._stages.sources import Origin

# Indices are computed for this many rows at once, since one batch's worth is mostly overhead.
_BLOCK_ROWS = 8192


class Rows(NamedTuple):
    """The records of one batch.

    Attributes:
        epoch: The epoch that they belong to.
        indices: Those to read: at least one.
        real: How many of them count. 0 for a host with no rows of its own, which reads a filler.
        examples: The records themselves, where an iterable dataset has already given them.
    """

    epoch: int
    indices: Any
    real: int
    examples: Sequence[Any] | None = None


def planned(
    dataset: Any, size: int, batcher: Batcher, shuffle: bool, seed: int, hosts: Hosts
) -> Stage:
    """This host's rows of each global batch, computed from the step alone."""
    share = size // hosts.count

    def length() -> float:
        return batcher.count(len(dataset), size)

    def check() -> None:
        if hosts.count > 1 and len(dataset) % size and not (batcher.drop_last or batcher.pad_last):
            raise ValueError(
                f"{len(dataset)} examples leave a short last batch, whose shape would differ "
                "between hosts. Pass pad_last=True or drop_last=True."
            )

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        check()
        (epoch,), done = pop(cursor, 0)
        n, steps, block = len(dataset), int(length()), max(1, _BLOCK_ROWS // share)
        order = draws.permutation(draws.make_key("order", seed, epoch), n) if shuffle else None
        for first in range(done, steps, block):
            starts = np.arange(first, min(first + block, steps)) * size + hosts.index * share
            # Past the end, every host's filler is the epoch's last example.
            positions = np.minimum(starts[:, None] + np.arange(share), n - 1)
            indices = order(positions.ravel()).reshape(-1, share) if order else positions
            reals = np.clip(n - starts, 0, share).tolist()
            for step, row, real in zip(itertools.count(first + 1), indices, reals):
                yield Rows(epoch, row[: real or 1], real), (epoch, step)

    def describe() -> str:
        return (
            f"indices(length={len(dataset)}, batch_size={size}, shuffle={shuffle}, "
            f"drop_last={batcher.drop_last})"
        )

    check()
    return Stage("indices", run, (), length, describe, check)


def sampled(dataset: Any, sampler: Any, size: int | None, batcher: Batcher) -> Stage:
    """Rows from a sampler, or with no `size` from a batch sampler.

    A sampler may be random in ways that we cannot see. So the cursor carries a checksum of its
    indices so far, and a resume that draws others fails rather than repeat or lose examples.
    """
    origin = Origin(sampler)

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        (epoch,), (done, expected) = pop(cursor, (0, 0))
        drawn = origin.open(scope)
        lists = map(list, drawn) if size is None else groups(drawn, size, batcher.drop_last)
        checksum = 0
        for step, indices in enumerate(lists, 1):
            scope.check()
            if not indices:
                raise ValueError(f"Batch {step - 1} of batch_sampler is empty. Leave it out.")
            checksum = zlib.crc32(repr(built_in(indices)).encode(), checksum)
            if step > done:
                yield Rows(epoch, indices, len(indices)), (epoch, (step, checksum))
            elif step == done:
                if checksum != expected:
                    break
                done = 0
        if done:
            raise ValueError(
                "The sampler gives other indices than it did before the state was saved. Make it "
                "deterministic (seed it, and call its set_epoch), or use shuffle=True."
            )

    def length() -> float | None:
        n = origin.length()
        return n if n is None or size is None else batcher.count(n, size)

    def describe() -> str:
        n = len(dataset) if hasattr(dataset, "__len__") else None
        return f"sampler(length={n}, batch_size={size}, drop_last={batcher.drop_last})"

    name = f"sampler({name_of(sampler)})"
    return Stage(name, run, (), length, describe, unresumable=origin.unresumable)


def streamed(
    upstream: Stage, size: int, batcher: Batcher, start: Callable[[], Any] | None
) -> Stage:
    """Rows of an iterable dataset, whose indices are its positions. `start` is called first."""

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        cursor, done = pop(cursor, 0)
        return rows(groups(open_to_hold(scope, cursor), size, batcher.drop_last), done)

    def rows(lists: Iterator[list[Any]], done: int) -> Pairs:
        if start:
            start()
        for group in lists:
            after, indices = group[-1][1], range(done, done := done + len(group))
            yield Rows(after[0], indices, len(group), [item for item, _ in group]), (*after, done)

    order = f"rows(batch_size={size}, drop_last={batcher.drop_last})"
    return upstream.then("rows", run, length=lambda n: batcher.count(n, size), order=order)


def built_in(index: Any) -> Any:
    """An index as built-in values, whose `repr` does not depend on a library or its version."""
    if type(index) is int:
        return index
    if isinstance(index, list | tuple):
        return [built_in(each) for each in index]
    if hasattr(index, "tolist"):
        return index.tolist()
    return operator.index(index) if hasattr(index, "__index__") else index
