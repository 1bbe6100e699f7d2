"""The first stage of a loader that computes its own indices."""

import itertools
from collections.abc import Iterator

import numpy as np

from prefetch import _checks
from prefetch._devices.hosts import Share
from prefetch._loader.config import Config
from prefetch._loader.rows import Rows
from prefetch._loader.weighting import Weights
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, Output, resumable, size_setting
from prefetch._stages.batching import group_count
from prefetch._stages.splitting import own_positions
from prefetch._state import draws
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, pop

# Indices are computed for this many rows at once, since one batch's worth is mostly overhead.
_BLOCK_ROWS = 8192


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
        order = epoch_order(scope.run.seed(config.seed), epoch, total)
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

    def epoch_order(seed: int, epoch: int, total: int) -> draws.Permutation:
        if weights is not None:
            key = draws.make_key("weights", seed, epoch)
            return lambda positions: weights.pick(draws.uniform(key, positions))
        if given.shuffle:
            return draws.permutation(draws.make_key("order", seed, epoch), total)
        return lambda positions: positions

    def own_rows(
        order: draws.Permutation, epoch: int, total: int, starts: range, size: int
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

    def length(done: int = 0) -> float:
        return group_count(examples() - done, config.size, drop_last)

    check()
    order = resumable(
        describe,
        setting=size_setting("its batch size", config.size),
        items_left=lambda cursor: length(items_from_source(cursor)),
        varies_by_epoch=config.is_random,
        splits_a_shuffle=config.is_random and hosts.count > 1,
    )
    output = Output(
        length, indexed=True, share=Share(hosts, exact=True) if hosts.count > 1 else None
    )
    execution = Execution(hosts="all" if given.hosts is None else "own")
    return Stage("indices", run, (), order, execution, output, check)
