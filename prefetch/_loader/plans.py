"""The first stage of a loader that computes its own indices."""

import dataclasses
from typing import Any

from prefetch._devices.hosts import Hosts, Share
from prefetch._loader.rows import Plan, Rows
from prefetch._loader.weighting import Weights
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, Output, resumable, size_setting
from prefetch._stages.batching import group_count
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._stages.splitting import own_positions
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, pop
from prefetch._state.default_seeds import Seed


@dataclasses.dataclass(frozen=True)
class Planner:
    """The arguments of a loader that computes its own indices.

    Attributes:
        size: Of a global batch.
        evens_out: Whether a short last batch is dropped or padded.
    """

    dataset: Any
    size: int
    drop_last: bool
    evens_out: bool
    shuffle: bool
    seed: Seed
    hosts: Hosts
    has_hosts: bool
    weights: Weights | None
    num_samples: int | None

    def plan(self, seed: int = 0) -> Plan:
        """For the dataset as it is now."""
        length = len(self.dataset)
        if self.weights is not None and self.weights.count != length:
            raise ValueError(
                f"There are {self.weights.count} weights for {length} examples. Pass one for each "
                "example: to weigh classes, class_weights[labels]."
            )
        length = self.num_samples or length
        return Plan(length, seed, self.shuffle, self.weights, self.hosts.count)

    def check_last_batch(self, examples: int) -> None:
        if self.hosts.count > 1 and examples % self.size and not self.evens_out:
            raise ValueError(
                f"{examples} examples leave a short last batch, whose shape would differ between "
                "hosts. Pass pad_last=True or drop_last=True."
            )


def planned(planner: Planner, relay: EpochRelay) -> Stage[Rows]:
    """Its entry counts examples, so that it can go on with another batch size."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Rows]:
        cursor, marks = relay.tell(scope, cursor, planner.dataset)
        cursor, log = scope.log(cursor)
        _, done = pop(cursor, 0)
        epoch = epoch_of(cursor)
        plan = planner.plan(scope.run.seed(planner.seed))
        done += scope.leaves_out * log.setting_at(done)[0]
        while done < plan.length:
            size, until = log.setting_at(done)
            stop = int(min(until, plan.length))
            if until > plan.length:
                planner.check_last_batch(stop - done)
            steps = int(group_count(stop - done, size, planner.drop_last))
            own, rounds = own_positions(0, steps, scope.only_for)
            starts = range(done + own.start * size, done + steps * size, own.step * size)
            for rows, behind in zip(plan.rows(epoch, starts, size, planner.hosts.index), rounds):
                after = min(done + behind * size, plan.length)
                yield rows, log.marked((epoch, after, *marks), after)
            done = stop

    def check() -> None:
        planner.check_last_batch(planner.plan().length)

    def describe() -> str:
        draws = f"shuffle={planner.shuffle}"
        if planner.weights is not None:
            draws = f"weights={planner.weights.digest}, num_samples={planner.plan().length}"
        return f"indices(length={len(planner.dataset)}, {draws}, drop_last={planner.drop_last})"

    def length() -> float:
        return group_count(planner.plan().length, planner.size, planner.drop_last)

    def items_left(cursor: Cursor) -> float:
        left = planner.plan().length - items_from_source(cursor)
        return group_count(left, planner.size, planner.drop_last)

    check()
    setting = size_setting("its batch size", planner.size)
    is_random = planner.shuffle or planner.weights is not None
    order = resumable(describe, setting=setting, items_left=items_left, varies_by_epoch=is_random)
    share = Share(planner.hosts, exact=True) if planner.hosts.count > 1 else None
    output = Output(length, indexed=True, share=share)
    execution = Execution(hosts="own" if planner.has_hosts else "all")
    return Stage("indices", run, (), order, execution, output, check)
