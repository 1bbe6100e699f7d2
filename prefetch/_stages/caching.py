"""Keeps one whole epoch in memory, and serves later epochs from it."""

from functools import partial
from typing import Any, TypeVar

from prefetch._batch.ownership import deep_copy
from prefetch._batch.tree import size_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ENDLESS, ONE_AT_A_TIME, Setting, resumable
from prefetch._stages.holding import Held, ReplayWindow, unread_items
from prefetch._state.cursor import Cursor, Pairs, epoch_of, pop, start_of

T = TypeVar("T")

# Beyond these, the size of an item is estimated.
_MOST_NODES = 100_000
_MOST_IN_LIST = 256


def cache(upstream: Stage[T], max_bytes: int | None) -> Stage[T]:
    if upstream.output.repeats == ENDLESS:
        raise ValueError("cache would never see the end of an endless repeat. Put it before that.")
    # The epoch that is cached, and its items, each with the entry that resumes after it.
    cached: tuple[int | None, list[tuple[T, Any]]] = (None, [])

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        epoch = epoch_of(cursor)
        _, entry = pop(cursor, None)
        # A resumed stream must cache the same epoch as the saved one did.
        wanted = scope.history().setting
        if scope.place.nesting:  # No state says which epoch each opened pipeline's cache is of.
            wanted = 0
        done = 0
        if entry is not None:
            wanted, _, _, done, *_ = entry  # The window's first epoch, and its items read.
        cached_epoch, items = cached
        if cached_epoch is not None and wanted in (None, cached_epoch):
            return ((deep_copy(item), (epoch, entry)) for item, entry in items[done:])
        if entry is None and wanted is not None:
            cursor = start_of(wanted)
        return fill(ReplayWindow(scope, cursor), epoch)

    def fill(window: ReplayWindow[T], epoch: int) -> Pairs[T]:
        nonlocal cached
        items: list[tuple[T, Any]] = []
        size = 0
        first: Held[T] | None = None
        for segment in window.segments():
            for held in segment:
                first = first or held
                item = held[2]
                if max_bytes is not None:
                    size += size_of(item, _MOST_NODES, _MOST_IN_LIST)
                    if size > max_bytes:
                        raise ValueError(
                            f"With item {len(items)}, the cache would hold {size:,} bytes, more "
                            f"than max_bytes={max_bytes:,}. Raise max_bytes, cache earlier while "
                            "the items are smaller, or remove the cache."
                        )
                entry = window.cursor(first, None)[1]
                items.append((deep_copy(item), entry))
                if window.read > window.read_at_save:
                    yield item, (epoch, entry)
        cached = (window.epoch, items)

    setting = Setting("its epoch", lambda: cached[0], is_epoch=True)
    order = resumable("cache", replays=True, setting=setting)
    output = upstream.output.regrouped()._replace(items_left=partial(unread_items, upstream))
    return upstream.then("cache", run, order=order, execution=ONE_AT_A_TIME, output=output)
