"""Fills a short list of examples to a whole batch, and marks the rows that are real.

A user's collator may sort, drop or transpose its rows. So it is given the real examples alone, and
what comes out is padded. Where the rows of that are not plain to see, a second call shows them.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from prefetch._batch import collated
from prefetch._batch.collate import collate_into, is_library_collator
from prefetch._batch.copies import copy_arrays
from prefetch._batch.leaves import Arrays
from prefetch._batch.memory import Memory
from prefetch._batch.padding import add_mask, pad_rows
from prefetch._batch.types import Array, Batch

Collator = Callable[[list[Any]], Batch]

_MOST_PROBES = 16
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
    batch = collate_fn(list(examples))
    refilled = _refill_dropped(_on_copies(collate_fn), examples, batch, size)
    return refilled or (batch, np.ones(size, bool))


def _collate_short(collate_fn: Collator, examples: list[Any], real: Array) -> tuple[Batch, Array]:
    collate = _on_copies(collate_fn)
    count = len(examples)
    size = len(real)
    try:
        short = collate(examples)
    except Exception:  # It may need a whole batch. If not, it will fail again.
        return _collate_fixed_size(collate, examples, real), real
    if collated.is_row_per_example(short, count):
        return collated.take_rows(short, _sources(real)), real
    refilled = _refill_dropped(collate, examples, short, size)
    if refilled is not None:
        return refilled
    mask = _first(count, size)
    padded = collate(_filled(examples, mask))
    grown = collated.Growth(short, padded, count, size)
    if grown.is_nothing():
        return _collate_fixed_size(collate, examples, real), real
    if grown.only_appends():
        return padded, mask
    if grown.is_only_in_rows():
        return grown.extend(_sources(mask)), mask
    if grown.changes_rows() and collated.same(short, collate(examples)):
        raise ValueError(
            "collate_fn puts its rows in another order, and also gives an array that has no axis "
            f"of examples, so pad_last can neither pad its result nor mask it. {_REMEDY}"
        )
    _warn_of_unknown_rows()
    return padded, mask


def _collate_fixed_size(collate: Collator, examples: list[Any], real: Array) -> Batch:
    """For a collator with one size of output. Its real rows must not depend on the filler."""
    batch = collate(_filled(examples, real))
    if len(examples) > 1:
        other = collate(_filled(examples, real, filler=0))
        if not collated.same_in_slots(batch, other, real):
            _warn_of_unknown_rows()
    return batch


def _refill_dropped(
    collate: Collator, examples: list[Any], batch: Batch, size: int
) -> tuple[Batch, Array] | None:
    """The padded batch and its mask, if the collator has left out some of the examples."""
    rows = collated.common_rows(batch)
    if rows is None or rows >= len(examples):
        return None
    mask = _first(rows, size)
    if rows == 0:
        return Arrays(batch).map(lambda leaf: pad_rows(leaf, size)), mask
    if not _gives_row_per_example(collate, examples):
        return None
    return collated.take_rows(batch, _sources(mask)), mask


def _gives_row_per_example(collate: Collator, examples: list[Any]) -> bool:
    """Tells a collator that drops examples from one whose first axis is time, say."""
    for example in examples[:: len(examples) // _MOST_PROBES + 1]:
        try:
            rows = collated.common_rows(collate([example]))
            if rows:
                return rows == 1 and collated.common_rows(collate([example] * 2)) == 2
        except Exception:  # Perhaps it dropped this one, and had nothing left to stack.
            continue
    return False


def _on_copies(collate_fn: Collator) -> Collator:
    """A collator may change its examples, and here it can be shown one more than once."""
    return lambda examples: collate_fn([copy_arrays(example) for example in examples])


def _filled(examples: list[Any], real: Array, filler: int = -1) -> list[Any]:
    if len(examples) == len(real):
        return examples
    return [examples[source] for source in _sources(real, filler)]


def _sources(real: Array, filler: int = -1) -> Array:
    """For each slot, which of the real rows goes there."""
    return np.where(real, np.cumsum(real) - 1, filler)


def _first(count: int, size: int) -> Array:
    return np.arange(size) < count


def _warn_of_unknown_rows() -> None:
    warnings.warn(
        "What collate_fn makes of the real examples of a short batch changes when fillers are "
        f"added. The mask is right only if it keeps them in order. {_REMEDY}",
        RuntimeWarning,
        stacklevel=2,
    )
