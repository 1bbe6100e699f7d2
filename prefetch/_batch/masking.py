"""Fills a short list of examples to a whole batch, and marks the rows that are real.

A user's collator may sort, drop or transpose its rows. It is itself called once for each batch, on
the filled list. What a stand-in makes of the real examples alone shows whether that kept its rows.
"""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from prefetch._batch import collated
from prefetch._batch.clones import copy_example
from prefetch._batch.collate import collate_into, is_library_collator
from prefetch._batch.copies import copy_writable
from prefetch._batch.dropping import Kept, find_kept
from prefetch._batch.memory import Memory
from prefetch._batch.padding import add_mask
from prefetch._batch.rehearsal import kinds_to_clone, rehearse, stand_in
from prefetch._batch.types import Array, Batch, Collator

_REMEDY = (
    "Keep the order of the examples in collate_fn, give every array an axis with one entry per "
    "example, or use drop_last=True."
)


def collate_padded(
    collate_fn: Collator, examples: list[Any], real: Array, mask_key: Hashable, memory: Memory
) -> Batch:
    """A batch of `len(real)` rows, with a mask that describes them.

    Args:
        collate_fn: Takes a list of examples.
        examples: One for each true entry of `real`. If there is none, one to use as a filler.
        real: Which slots of the batch have an example.
        mask_key: As in `pad_and_mask`.
        memory: Where the library's own collator writes.
    """
    if is_library_collator(collate_fn):
        return add_mask(collate_into(collate_fn, _filled(examples, real), memory), real, mask_key)
    slots = real if real.any() else _first(1, len(real))
    if slots.all():
        batch, mask = _collate_whole(collate_fn, examples)
    else:
        batch, mask = _collate_short(collate_fn, examples, slots)
    return add_mask(batch, mask & real.any(), mask_key)


def _collate_whole(collate_fn: Collator, examples: list[Any]) -> tuple[Batch, Array]:
    size = len(examples)
    # Collators often pop a key, which a stand-in would then miss.
    intact = [dict(example) if type(example) is dict else example for example in examples]
    batch = collate_fn(list(examples))
    kept = None if collated.has_plain_rows(batch, size) else find_kept(collate_fn, intact, batch)
    if kept is not None:
        return _refill(batch, kept, size)
    return batch, np.ones(size, bool)


def _collate_short(collate_fn: Collator, examples: list[Any], real: Array) -> tuple[Batch, Array]:
    try:
        short = rehearse(collate_fn, examples)
    except Exception:  # It may need a whole batch, or the very examples. If not, it fails again.
        is_sure = _ignores_filler(collate_fn, examples, real)
        return _as_filled(collate_fn(_filled(examples, real)), real, is_sure)
    kept = find_kept(collate_fn, examples, short)
    real = _checkable_slots(collate_fn, examples, real, short)
    kinds = kinds_to_clone(collate_fn, examples)
    # Even where this result is of no use, the call leaves the collator as a whole batch would.
    padded = collate_fn([copy_example(example, kinds) for example in _filled(examples, real)])
    if kept is not None:
        return _refill(short, kept, len(real))
    grown = collated.Growth(short, padded, real)
    if grown.is_nothing():
        padded = copy_writable(padded)  # A stand-in may share the buffer that it lies in.
        return _as_filled(padded, real, _ignores_filler(collate_fn, examples, real))
    if grown.only_adds_fillers():
        return padded, real
    if grown.is_only_in_rows():
        return grown.extend(_sources(real)), real
    padded = copy_writable(padded)
    if grown.moves_rows() and _is_repeatable(collate_fn, examples):
        raise ValueError(
            "collate_fn puts its rows in another order, and also gives an array that has no axis "
            f"of examples, so pad_last can neither pad its result nor mask it. {_REMEDY}"
        )
    return _as_filled(padded, real, is_sure=False)


def _checkable_slots(collate_fn: Collator, examples: list[Any], real: Array, short: Batch) -> Array:
    """Fillers within a joined field cannot be told from a new order, so there they go last."""
    first = _first(len(examples), len(real))
    if np.array_equal(real, first):
        return real
    grown = collated.Growth(short, rehearse(collate_fn, _filled(examples, real)), real)
    return real if grown.is_only_in_rows() else first


def _ignores_filler(collate_fn: Collator, examples: list[Any], real: Array) -> bool:
    """For a collator with one size of output: whether its real rows are where they were put."""
    if len(examples) == 1:
        return True
    try:
        one = rehearse(collate_fn, _filled(examples, real))
        other = rehearse(collate_fn, _filled(examples, real, filler=0))
    except Exception:
        return False
    return collated.same_in_slots(one, other, real)


def _is_repeatable(collate_fn: Collator, examples: list[Any]) -> bool:
    with stand_in(collate_fn, examples) as collate:
        return collated.same(copy_writable(collate(examples)), collate(examples))


def _refill(batch: Batch, kept: Kept, size: int) -> tuple[Batch, Array]:
    mask = _first(kept.rows, size)
    return collated.take_along(batch, kept.axes, _sources(mask)), mask


def _filled(examples: list[Any], real: Array, filler: int = -1) -> list[Any]:
    if len(examples) == len(real):
        return examples
    return [examples[source] for source in _sources(real, filler)]


def _sources(real: Array, filler: int = -1) -> Array:
    """For each slot, which of the real rows goes there."""
    return np.where(real, np.cumsum(real) - 1, filler)


def _first(count: int, size: int) -> Array:
    return np.arange(size) < count


def _as_filled(batch: Batch, real: Array, is_sure: bool) -> tuple[Batch, Array]:
    if not is_sure:
        warnings.warn(
            "pad_last cannot tell where collate_fn puts the real examples of a short batch. "
            f"The mask is right only if it keeps them in order. {_REMEDY}",
            RuntimeWarning,
            stacklevel=2,
        )
    return batch, real
