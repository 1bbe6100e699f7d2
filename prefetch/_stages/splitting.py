"""Gives each host its own items."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from prefetch._devices.hosts import Hosts, Share
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ENDLESS, Execution, Setting, resumable
from prefetch._stages.holding import watched
from prefetch._state.cursor import Cursor, Pairs, epoch_of, is_start
from prefetch._state.splits import SequenceLog

T = TypeVar("T")


def for_host(upstream: Stage[T], hosts: Hosts) -> Stage[T]:
    """An item's cursor is the end of its round of `hosts.count` items, the same on all hosts."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        if hosts.count == 1:
            return scope.open(cursor)
        if upstream.output.indexed:
            if is_start(cursor):  # The other hosts' items are not read, so their recipe stands in.
                recipe = "".join(stage.order.describe() for stage in upstream.walk())
                epoch = epoch_of(cursor)
                log_whole_sequence(scope, epoch, [recipe, epoch if is_shuffled else 0])
            return scope.open(cursor, only_for=hosts)
        pairs = watched(scope, scope.open(cursor))
        log = _sequence_log(scope, epoch_of(cursor))
        if log is not None and is_start(cursor) and upstream.output.share is None:
            pairs = _logged(pairs, log)
        return from_each_round(scope, pairs)

    def from_each_round(scope: Scope, pairs: Pairs[T]) -> Pairs[T]:
        skipping = [meter for meter in scope.meter.walk() if meter.execution.workers_option]
        while len(one_round := list(itertools.islice(pairs, hosts.count))) > hosts.index:
            if skipping and any(meter.skips or meter.nested_skips for meter in skipping):
                skipping = []
                scope.run.warn_once(
                    "skip before for_host",
                    "A stage before for_host has skipped an error. Unless every host skips the "
                    "same one, their items overlap from here on. Put for_host before the stage "
                    "with max_errors.",
                )
            item, _ = one_round[hosts.index]
            _, after = one_round[-1]
            yield item, after

    def length(total: float) -> float:
        return ENDLESS if total == ENDLESS else len(range(hosts.index, int(total), hosts.count))

    def change_from(saved: tuple[int, int]) -> str:
        if saved == part:
            return ""
        return (
            f"from host {saved[0]} of {saved[1]} to host {hosts.index} of {hosts.count}, which is "
            "exact only if no filter, repeat or skip after it has put the hosts out of step"
        )

    part = (hosts.index, hosts.count)
    is_shuffled = any(stage.order.shared_draws for stage in upstream.walk())
    order = resumable(
        "for_host",
        setting=Setting(lambda: part, change_from, replayable=False),
        items_left=lambda cursor: upstream.items_left(cursor, length),
        needs_one_epoch_on_all_hosts=is_shuffled and hosts.count > 1,
    )
    output = dataclasses.replace(upstream.output, indexed=False)
    if hosts.count > 1:
        output = dataclasses.replace(output, share=Share(hosts, exact=True), split_by_host=True)
    output = output.counted(upstream.output, length)
    execution = Execution(hands_on_memory=True, hosts="own")
    return upstream.then("for_host", run, order=order, execution=execution, output=output)


def own_positions(done: int, total: int, hosts: Hosts | None) -> tuple[range, Iterator[int]]:
    """For an indexed stage: the items to give, and how many of all hosts' lie behind each."""
    index, count = (0, 1) if hosts is None else (hosts.index, hosts.count)
    ends = itertools.chain(range(done + count, total, count), [total])
    return range(done + index, total, count), ends


def log_whole_sequence(scope: Scope, epoch: int, items: Sequence[Any]) -> None:
    """For indexed data, of which `for_host` sees only its own items."""
    log = _sequence_log(scope, epoch)
    if log is not None:
        log.add_all(items)
        log.end(len(items))


def _sequence_log(scope: Scope, epoch: int) -> SequenceLog | None:
    """None if nothing would compare it. Each host may open other inputs."""
    if scope.run.splits is None or scope.place.nesting:
        return None
    return SequenceLog(scope.run.splits, scope.label, epoch)


def _logged(pairs: Pairs[T], log: SequenceLog) -> Pairs[T]:
    for pair in pairs:
        log.add(pair[0])
        yield pair
    log.end()
