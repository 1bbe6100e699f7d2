"""Shuffles a stream through a buffer."""

import collections
from typing import Any

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs, Stage
from prefetch._stages.draws import draw, make_key
from prefetch._stages.holding import Trail


def shuffle(upstream: Stage, size: int, seed: int) -> Stage:
    ordinal = upstream.random_stages()

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        trail = Trail(scope, cursor)
        return _shuffled(trail, size, make_key("shuffle", seed, ordinal, trail.epoch))

    order = f"shuffle({size}, seed={seed})"
    return upstream.then(f"shuffle({size})", run, order=order, random=True)


def _shuffled(trail: Trail, size: int, key: int) -> Pairs:
    """An item's slot depends on its index alone, so reading again refills the same slots."""
    held: collections.OrderedDict[int, tuple[int, Any]] = collections.OrderedDict()  # Oldest first.

    def after(drained: int) -> Cursor:
        return trail.cursor(next(iter(held.values()))[0] if held else trail.read, drained)

    slot = trail.read if trail.read < size else draw(key, trail.read) % size
    for index, item in trail:
        held[slot] = index, item
        slot = index + 1 if index + 1 < size else draw(key, index + 1) % size
        chosen = held.pop(slot, None)
        if chosen and index >= trail.seen:
            yield chosen[1], after(0)

    slots = sorted(range(min(size, trail.read)), key=lambda slot: draw(key, -1 - slot))
    for drained, slot in enumerate(slots, 1):
        chosen = held.pop(slot, None)
        if chosen and drained > (trail.note or 0):
            yield chosen[1], after(drained)
