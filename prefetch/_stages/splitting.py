"""Gives each host its own items, and notes what it splits so that the hosts can compare."""

import collections
import dataclasses
import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from prefetch._devices.hosts import Hosts, Share
from prefetch._runtime.scope import Place, Scope, SplitChecksum, StreamContext
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ENDLESS, Execution, Setting, resumable
from prefetch._state.cursor import Cursor, Pairs, epoch_of, is_start
from prefetch._state.fingerprint import fingerprint

T = TypeVar("T")

# How many items of an epoch the hosts compare. Those beyond are only counted.
_MOST_NAMES = 100_000
_MOST_OTHERS = 256


def for_host(upstream: Stage[T], hosts: Hosts) -> Stage[T]:
    """An item's cursor is the end of its round of `hosts.count` items, the same on all hosts."""
    is_shuffled = any(stage.order.varies_by_epoch for stage in upstream.walk())
    for stage in upstream.walk():
        if stage.order.seed is not None:
            stage.order.seed.share()
    is_indexed = upstream.output.indexed
    split_early = None if is_indexed or hosts.count == 1 else _split_before_skips(upstream, hosts)

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        if hosts.count == 1 or (split_early and scope.context.rules >= 3):
            return scope.open(cursor)
        if not is_indexed:
            return _from_each_round(scope, cursor, upstream, hosts)
        if is_start(cursor):  # The other hosts' items are not read, so their stages stand in.
            stages = "".join(stage.order.describe() for stage in upstream.walk())
            epoch = epoch_of(cursor)
            log_whole_sequence(scope, epoch, [stages, epoch if is_shuffled else 0])
        return scope.open(cursor, only_for=hosts)

    def length(total: float) -> float:
        return ENDLESS if total == ENDLESS else len(range(hosts.index, int(total), hosts.count))

    def check_change(_: object, change: str, context: StreamContext, place: Place) -> None:
        remedy = (
            "Save every host's position with gather_state. To change the number of hosts, use "
            "from_shards, or wait for the start of an epoch"
        )
        if place.replayed:
            raise ValueError(f"{change}, but a later stage holds that host's items. {remedy}.")
        if place.drifts:
            context.resume_differs(
                f"{change}, but after a later filter, repeat or max_errors each host has a "
                f"position of its own. {remedy}"
            )

    part = (hosts.index, hosts.count)
    order = resumable(
        "for_host",
        setting=Setting("its part", lambda: part, _text, check_change, is_host=True),
        splits_a_shuffle=is_shuffled and hosts.count > 1,
        splits_by_count=hosts.count > 1 and not is_indexed and not split_early,
    )
    output = upstream.output._replace(indexed=False)
    if hosts.count > 1:
        output = output._replace(share=Share(hosts, exact=True), split_by_host=True)
    output = output._replace(items_left=lambda cursor: upstream.items_left(cursor, length))
    execution = Execution(
        hands_on_memory=True, holds=hosts.count > 1 and not is_indexed, hosts="own"
    )
    return Stage("for_host", run, (split_early or upstream,), order, execution, output)


def _text(part: tuple[int, int]) -> str:
    return f"host {part[0]} of {part[1]}"


def _split_before_skips(stage: Stage[T], hosts: Hosts) -> Stage[T] | None:
    """Moves the split before the last maps, as far as the first that may skip, if one may.

    A skip on one host then moves no other item, and each host maps only its own.
    """
    if not stage.order.per_item:
        return None
    (upstream,) = stage.inputs
    split = _split_before_skips(upstream, hosts)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        if scope.context.rules < 3:
            return scope.open(cursor)
        return _from_each_round(scope, cursor, upstream, hosts)

    if split is None and stage.order.skips:
        order = resumable("", splits_by_count=True)
        split = upstream.then("for_host", run, order=order, output=upstream.output)
    return split and dataclasses.replace(stage, inputs=(split,))


def _from_each_round(
    scope: Scope, cursor: Cursor, upstream: Stage[Any], hosts: Hosts
) -> Pairs[Any]:
    pairs = scope.open(cursor)
    log = _sequence_log(scope, epoch_of(cursor))
    if log is not None and is_start(cursor) and upstream.output.share is None:
        pairs = log.logged(pairs)
    rounds = iter(lambda: list(itertools.islice(pairs, hosts.count)), [])
    return ((each[hosts.index][0], each[-1][1]) for each in rounds if len(each) > hosts.index)


def own_positions(done: int, total: int, hosts: Hosts | None) -> tuple[range, Iterator[int]]:
    """For an indexed stage: the items to give, and how many of all hosts' lie behind each."""
    index, count = (0, 1) if hosts is None else (hosts.index, hosts.count)
    ends = itertools.chain(range(done + count, total, count), [total])
    return range(done + index, total, count), ends


def log_whole_sequence(scope: Scope, epoch: int, items: Sequence[Any]) -> None:
    """For indexed data, of which `for_host` sees only its own items."""
    if log := _sequence_log(scope, epoch):
        for item in items:
            if not log.add(item):
                break
        log.end(len(items))


def _sequence_log(scope: Scope, epoch: int) -> "SequenceLog | None":
    """None if nothing would compare it. Each host may open other inputs."""
    if scope.context.splits is None or scope.place.nesting:
        return None
    # All the shards of `from_shards` must split one sequence too.
    return SequenceLog(scope.context.splits, re.sub(r'"shard \d+"', "", scope.label), epoch)


class SequenceLog:
    """Queues checksums of the sequence that `for_host` splits, for `sync_hosts` to compare."""

    def __init__(self, queue: collections.deque[SplitChecksum], label: str, epoch: int) -> None:
        self._queue = queue
        self._name = (label, epoch)
        self._count = 0
        self._checksum = 0
        self._are_names = True

    def logged(self, pairs: Pairs[T]) -> Pairs[T]:
        """Queues a checksum after 1, 2, 4 and so on items, and at the end."""
        for pair in pairs:
            if self.add(pair[0]) and self._count.bit_count() == 1:
                self._queue.append((*self._name, self._count, self._checksum))
            yield pair
        self.end(self._count)

    def add(self, item: object) -> bool:
        """False once items are only counted."""
        self._count += 1
        if self._count > (_MOST_NAMES if self._are_names else _MOST_OTHERS):
            return False
        if isinstance(item, str | os.PathLike):  # Each host may keep its files in its own folder.
            self._checksum = zlib.crc32(os.fsencode(os.path.basename(item)), self._checksum)
        else:
            self._are_names = self._are_names and isinstance(item, int | np.integer)
            self._checksum = fingerprint(item, self._checksum)
        return True

    def end(self, length: int) -> None:
        self._queue.append((*self._name, -1, fingerprint(length, self._checksum)))
