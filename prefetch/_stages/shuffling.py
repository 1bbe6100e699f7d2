"""Shuffles a stream through a buffer, or indexed data in full."""

import collections
from typing import Any, TypeVar

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import HANDS_ON_MEMORY, resumable
from prefetch._stages.holding import Held, ReplayWindow, replaying, unread_items
from prefetch._state.cursor import Cursor, Pairs, epoch_of, pop
from prefetch._state.randomness import Shuffle, make_key, random_bits

T = TypeVar("T")


def shuffle(upstream: Stage[T], size: int, seed: int) -> Stage[T]:
    number = upstream.random_stages()

    def shuffled(window: ReplayWindow[T]) -> Pairs[T]:
        """An item's slot depends on its index alone, so reading again fills the same slots."""
        key = key_of(window.epoch)
        slots: collections.OrderedDict[int, Held[T]] = collections.OrderedDict()  # Oldest first.

        def after(drained: int) -> Cursor:
            return window.cursor(next(iter(slots.values()), None), drained)

        drained_at_save = window.stage_state or 0
        for segment in window.segments():
            slot = _slot_of(key, size, window.read)
            for held in segment:
                slots[slot] = held
                slot = _slot_of(key, size, window.read)
                chosen = slots.pop(slot, None)
                if chosen and window.read > window.read_at_save:
                    yield chosen[2], after(0)

            for drained, slot in enumerate(_draining_order(key, size, window.read), 1):
                chosen = slots.pop(slot, None)
                if chosen and drained > drained_at_save:
                    yield chosen[2], after(drained)
            drained_at_save = 0

    def key_of(epoch: int) -> int:
        return make_key("shuffle", seed, number, epoch)

    def items_left(cursor: Cursor) -> float | None:
        _, (epoch, _, _, read, drained, *_) = pop(cursor, (0, cursor, 0, 0, 0))
        unread = unread_items(upstream, cursor)
        key = key_of(epoch)
        # The slot of the next item to come is always empty.
        waiting = _draining_order(key, size, read)[drained:] if drained else range(min(size, read))
        held = len(waiting) - (_slot_of(key, size, read) in waiting)
        return None if unread is None else unread + held

    description = f"shuffle({size}, seed={seed})"
    output = upstream.output.regrouped()._replace(items_left=items_left)
    traits: dict[str, Any] = {"numbered": True, "varies_by_epoch": True}
    return replaying(upstream, f"shuffle({size})", shuffled, description, output, **traits)


def shuffle_all(upstream: Stage[T], seed: int) -> Stage[T]:
    """The source reads in the new order, so this holds nothing and needs no entry."""
    if not (upstream.output.indexed and next(upstream.walk()).order.is_permutable):
        raise ValueError(
            "shuffle() with no size needs a list, an array or a dataset with __getitem__ and no "
            f"__iter__, followed only by map, skip or prefetch, but this is {upstream}. Pass a "
            "buffer size, as in shuffle(10_000), or shuffle earlier. A DataLoader has shuffle=True."
        )
    number = upstream.random_stages()

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        key = make_key("shuffle all", seed, number, epoch_of(cursor))
        scope.shuffles += (Shuffle(key, 0),)
        return scope.open(cursor)

    order = resumable(f"shuffle(all, seed={seed})", numbered=True, varies_by_epoch=True)
    return upstream.then(
        "shuffle", run, order=order, execution=HANDS_ON_MEMORY, output=upstream.output
    )


def _slot_of(key: int, size: int, index: int) -> int:
    return index if index < size else random_bits(key, index) % size


def _draining_order(key: int, size: int, read: int) -> list[int]:
    return sorted(range(min(size, read)), key=lambda slot: random_bits(key, -1 - slot))
