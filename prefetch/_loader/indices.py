"""The first stage of a loader that reads by index: its own plan, or the user's sampler."""

import collections
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from prefetch import _checks
from prefetch._batch import leaves
from prefetch._devices.hosts import Share
from prefetch._loader.config import Config
from prefetch._loader.rows import Rows, built_in
from prefetch._pipeline import Pipeline
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import Execution, Order, Output, resumable, size_setting
from prefetch._stages.batching import Group, group_count, groups
from prefetch._stages.sources import SourceOpener
from prefetch._stages.splitting import own_positions
from prefetch._state import randomness
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, pop, pop_mark
from prefetch._state.default_seeds import FunctionCall
from prefetch._state.history import Mark
from prefetch._stream import Stream
from prefetch._types import Array

# Indices are computed for this many rows at once, since one batch's worth is mostly overhead.
_BLOCK_ROWS = 8192
_LONGEST_TALLY = 2**27


def planned(config: Config) -> Stage[Rows]:
    """Its entry counts examples, so that it can go on with another batch size."""
    given, hosts, drop_last = config.given, config.hosts, config.batcher.drop_last
    weights = None if given.weights is None else Weights(given.weights)
    num_samples = _checks.optional_integer("num_samples", given.num_samples, 1)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Rows]:
        cursor, marks = config.relay.tell(scope, cursor, config.dataset)
        cursor, log = scope.log(cursor)
        _, done = pop(cursor, 0)
        epoch = epoch_of(cursor)
        total = examples()
        order = epoch_order(scope.context.seed(config.seed), epoch, total)
        done += scope.leaves_out * log.setting_at(done)[0]
        while done < total:
            size, until = log.setting_at(done)
            stop = int(min(until, total))
            if until > total:
                check_last_batch(stop - done)
            steps = int(group_count(stop - done, size, drop_last))
            own, rounds = own_positions(0, steps, scope.only_for)
            starts = range(done + own.start * size, done + steps * size, own.step * size)
            for rows, behind in zip(own_rows(order, epoch, total, starts, size), rounds):
                after = min(done + behind * size, total)
                yield rows, log.marked((epoch, after, *marks), after)
            done = stop

    def examples() -> int:
        """In an epoch, with the dataset as it is now."""
        count = len(config.dataset)
        if weights is not None and weights.count != count:
            raise ValueError(
                f"There are {weights.count} weights for {count} examples. Pass one for each "
                "example: to weigh classes, class_weights[labels]."
            )
        return num_samples or count

    def epoch_order(seed: int, epoch: int, total: int) -> randomness.Permutation:
        if weights is not None:
            key = randomness.make_key("weights", seed, epoch)
            return lambda positions: weights.pick(randomness.uniform(key, positions))
        if given.shuffle:
            return randomness.permutation(randomness.make_key("order", seed, epoch), total)
        return lambda positions: positions

    def own_rows(
        order: randomness.Permutation, epoch: int, total: int, starts: range, size: int
    ) -> Iterator[Rows]:
        """This host's part of the global batches of `size` that begin at `starts`."""
        share = size // hosts.count
        width = min(share, total)  # A batch may be far larger than the data.
        block = max(1, _BLOCK_ROWS // share)
        for first in range(0, len(starts), block):
            some = starts[first : first + block]
            own_starts = np.minimum(
                np.fromiter(some, np.int64) + min(hosts.index * share, total), total
            )
            # Past the end, every host pads with the epoch's last example.
            positions = np.minimum(own_starts[:, None] + np.arange(width), total - 1)
            indices = order(positions.ravel()).reshape(-1, width)
            reals = np.clip(total - own_starts, 0, width).tolist()
            for i, start, real in zip(itertools.count(), some, reals):
                repeats = None if weights is None else (positions[i] + 1).tolist()
                yield Rows(epoch, indices[i, : real or 1], real, share, None, repeats, start)

    def check_last_batch(count: int) -> None:
        if hosts.count > 1 and count % config.size and not (drop_last or config.batcher.pad_last):
            raise ValueError(
                f"{count} examples leave a short last batch, whose shape would differ between "
                "hosts. Pass pad_last=True or drop_last=True."
            )

    def check() -> None:
        check_last_batch(examples())

    def describe() -> str:
        how = f"shuffle={bool(given.shuffle)}"
        if weights is not None:
            how = f"weights={weights.digest}, num_samples={examples()}"
        return f"indices(length={len(config.dataset)}, {how}, drop_last={drop_last})"

    def items_left(cursor: Cursor) -> float:
        return group_count(examples() - items_from_source(cursor), config.size, drop_last)

    check()
    order = resumable(
        describe,
        setting=size_setting("its batch size", config.size),
        varies_by_epoch=config.is_random,
        splits_a_shuffle=config.is_random and hosts.count > 1,
    )
    share = Share(hosts, exact=True) if hosts.count > 1 else None
    output = Output(items_left, indexed=True, share=share)
    execution = Execution(hosts="all" if given.hosts is None else "own")
    return Stage("indices", run, (), order, execution, output, check)


def sampled(config: Config) -> Stage[Rows]:
    """Rows from a sampler or a batch sampler.

    A sampler may be random in ways that we cannot see. So the cursor carries a checksum of its
    indices so far, and a resume that draws others fails rather than repeat or lose examples.
    """
    given, dataset, drop_last = config.given, config.dataset, config.batcher.drop_last
    sampler = given.batch_sampler if given.sampler is None else given.sampler
    size = None if given.sampler is None else config.size
    is_seeded = given.transform is not None or config.workers.processes
    opener = SourceOpener(sampler)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Rows]:
        with opener.in_use(scope), FunctionCall(scope.context.rules):
            yield from one_epoch(scope, cursor)

    def one_epoch(scope: Scope, cursor: Cursor) -> Pairs[Rows]:
        epoch = epoch_of(cursor)
        box = opener.make(epoch)
        cursor, marks = config.relay.tell(scope, cursor, box[0], dataset)
        is_pipeline = isinstance(sampler, Pipeline)
        if is_pipeline:
            cursor, box[0], mark = _run_of_pipeline(scope, cursor, sampler)
            marks += (mark,)
        cursor, log = scope.log(cursor)
        _, entry = pop(cursor, (0, 0, 0))
        drawn, _ = opener.open(scope, box, is_source=False)
        del box
        tally = _Tally(dataset, size is not None, is_seeded and scope.context.rules > 1)
        _draw_again(scope, drawn, tally, entry)
        if size is None:
            lists = (Group(indices, len(indices)) for indices in map(list, drawn))
        else:
            lists = (group for group, _ in groups(drawn, log, tally.count, drop_last))
        for indices, full_size in lists:
            scope.check()
            repeats = tally.add(indices)
            after = (epoch, (tally.count, tally.checksum, 0), *marks)
            rows = Rows(epoch, indices, len(indices), full_size, repeats=repeats)
            yield rows, log.marked(after, tally.count)

    def items_left(cursor: Cursor) -> float | None:
        done: int = pop(cursor, (0, 0, 0))[1][0]
        count = opener.length()
        if count is None:
            return None
        return count - done if size is None else group_count(count - done, size, drop_last)

    def describe() -> str:
        count = len(dataset) if hasattr(dataset, "__len__") else None
        batches = "batch_size=None, " if size is None else ""
        return f"sampler(length={count}, {batches}drop_last={drop_last})"

    setting = None if size is None else size_setting("its batch size", size)
    order = Order(describe, opener.unresumable, setting, is_one_shot=opener.is_one_shot)
    return Stage(f"sampler({name_of(sampler)})", run, (), order, Execution(), Output(items_left))


def _run_of_pipeline(
    scope: Scope, cursor: Cursor, sampler: Pipeline[Any]
) -> tuple[Cursor, Stream[Any], Mark]:
    """A pipeline counts its own epochs, so a mark says which one this pass of the loader has."""
    history = scope.history("p")
    cursor, mark = pop_mark(cursor, history)
    epoch = epoch_of(cursor)
    own_epoch = None
    # Later epochs follow on from the resumed one.
    if scope.context.is_resumed and history.setting is None:
        mark = mark or history.reached
        own_epoch = history.setting = max(0, epoch + (mark.check - mark.epoch if mark else 0))
    stream = sampler.iterate(epoch=own_epoch)
    return cursor, stream, Mark(history, epoch, 0, stream.epoch)


class _Tally:
    """What a sampler has given so far in one pass.

    Attributes:
        count: Indices, or from a batch sampler, batches.
    """

    def __init__(self, dataset: Any, single_indices: bool, numbers_repeats: bool) -> None:
        self.single_indices = single_indices
        self.count = 0
        self.checksum = 0
        self._numbers_repeats = numbers_repeats
        length = len(dataset) if numbers_repeats and hasattr(dataset, "__len__") else 0
        self._times = np.zeros(min(length, _LONGEST_TALLY), np.uint32).data  # A dict is 25x this.
        self._times_of_others: collections.Counter[str] = collections.Counter()

    def add(self, indices: list[Any]) -> list[int] | None:
        """How often each of `indices` has come before, if that is wanted."""
        if not indices:
            raise ValueError(f"Batch {self.count} of batch_sampler is empty. Leave it out.")
        plain = built_in(indices)
        text = repr(plain)
        if self.single_indices:  # The same text however they are batched.
            text = f"{text[1:-1]}, "
        self.checksum = zlib.crc32(text.encode(), self.checksum)
        self.count += len(indices) if self.single_indices else 1
        return [self._count_one(index) for index in plain] if self._numbers_repeats else None

    def _count_one(self, index: object) -> int:
        if type(index) is int and 0 <= index < len(self._times):
            self._times[index] += 1
            return self._times[index] - 1
        self._times_of_others[repr(index)] += 1
        return self._times_of_others[repr(index)] - 1


def _draw_again(
    scope: Scope, drawn: Iterator[Any], tally: _Tally, entry: tuple[int, int, int]
) -> None:
    """A state of format 1 has a checksum over whole batches, of the size that it gives."""
    done, expected, format_1_size = entry
    format_1_checksum = 0
    while tally.count < done:
        scope.check()
        if tally.single_indices:
            indices = list(itertools.islice(drawn, min(format_1_size or 1024, done - tally.count)))
        else:
            indices = list(next(drawn, ()))
        if not indices:
            break
        tally.add(indices)
        if format_1_size:
            format_1_checksum = zlib.crc32(repr(built_in(indices)).encode(), format_1_checksum)
    if expected != (format_1_checksum if format_1_size else tally.checksum):
        scope.context.resume_differs(
            "the sampler gives other indices than it did before the state was saved. Make it "
            "depend only on a seed and on its set_epoch, or use shuffle=True"
        )


class Weights:
    """Picks examples by weight, at a cost that does not grow with their number.

    It is the inverse of the cumulative distribution, with a table of where to start looking.

    Attributes:
        digest: Stands for the weights in a saved state.
    """

    def __init__(self, given: object) -> None:
        weights = _checked_weights(given)
        self.count = len(weights)
        self._ends = np.cumsum(weights / weights.max())  # Scaled, so that the sum is finite.
        self._ends /= self._ends[-1]
        self.digest = f"{zlib.crc32(self._ends.astype('<f8', copy=False).data):08x}"
        self._cells = 1 << (self.count - 1).bit_length()  # A power of two, so no product rounds.
        edges = np.arange(self._cells + 1) / self._cells
        firsts = np.searchsorted(self._ends, edges, side="right")
        self._firsts = np.minimum(firsts, self.count - 1).astype(np.min_scalar_type(self.count))

    def pick(self, fractions: Array) -> Array:
        """The example at each fraction, from 0 up to 1, of the total weight."""
        cells = (fractions * self._cells).astype(np.int64)
        low = self._firsts[cells].astype(np.int64)
        high = self._firsts[cells + 1].astype(np.int64)
        unsettled = np.flatnonzero(low < high)
        while unsettled.size:
            middle = (low[unsettled] + high[unsettled]) // 2
            is_beyond = self._ends[middle] <= fractions[unsettled]
            low[unsettled[is_beyond]] = middle[is_beyond] + 1
            high[unsettled[~is_beyond]] = middle[~is_beyond]
            unsettled = unsettled[low[unsettled] < high[unsettled]]
        return low


def _checked_weights(given: object) -> Array:
    array = leaves.as_array(list(given) if isinstance(given, tuple | range) else given)
    if array is None or array.ndim != 1 or array.dtype.kind == "c":
        raise TypeError(
            f"weights must be a list or 1-D array, one for each example, not {given!r:.60}."
        )
    weights = np.asarray(array, np.float64)
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if bad.size:
        raise ValueError(
            f"weights must be finite and not negative, but weights[{bad[0]}] is {weights[bad[0]]}."
        )
    if not weights.any():
        raise ValueError("weights are all 0, so no example can be drawn. Give some a weight.")
    return weights
