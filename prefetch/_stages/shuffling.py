"""Shuffles a stream through a buffer."""

import collections
import dataclasses
from typing import TypeVar

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import resumable
from prefetch._stages.holding import Held, ReplayWindow
from prefetch._state.cursor import Cursor, Pairs
from prefetch._state.draws import draw, make_key

T = TypeVar("T")


def shuffle(upstream: Stage[T], size: int, seed: int) -> Stage[T]:
    number = upstream.random_stages()

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        window: ReplayWindow[T] = ReplayWindow(scope, cursor)
        return _shuffled(window, size, make_key("shuffle", seed, number, window.epoch))

    name = f"shuffle({size})"
    order = resumable(
        f"shuffle({size}, seed={seed})",
        replays=True,
        numbered=True,
        draws=name,
        shared_draws=(f"shuffle(seed={seed}), as random stage {number + 1}",),
    )
    output = dataclasses.replace(upstream.output.regrouped(), length=upstream.output.length)
    return upstream.then(name, run, order=order, output=output)


def _shuffled(window: ReplayWindow[T], size: int, key: int) -> Pairs[T]:
    """An item's slot depends on its index alone, so reading again refills the same slots."""
    slots: collections.OrderedDict[int, Held[T]] = collections.OrderedDict()  # Oldest first.

    def slot_of(index: int) -> int:
        return index if index < size else draw(key, index) % size

    def after(drained: int) -> Cursor:
        return window.cursor(next(iter(slots.values()), None), drained)

    drained_at_save = window.stage_state or 0
    for segment in window.segments():
        slot = slot_of(window.read)
        for held in segment:
            slots[slot] = held
            slot = slot_of(window.read)
            chosen = slots.pop(slot, None)
            if chosen and window.read > window.read_at_save:
                yield chosen[2], after(0)

        order = sorted(range(min(size, window.read)), key=lambda slot: draw(key, -1 - slot))
        for drained, slot in enumerate(order, 1):
            chosen = slots.pop(slot, None)
            if chosen and drained > drained_at_save:
                yield chosen[2], after(drained)
        drained_at_save = 0
