"""Fills a short list of examples to a whole batch, and marks the rows that are real."""

from collections.abc import Callable, Hashable
from typing import Any

from prefetch._batch.collate import collate_into, is_library_collator
from prefetch._batch.memory import Memory
from prefetch._batch.padding import add_mask
from prefetch._batch.types import Array, Batch


def collate_padded(
    collate_fn: Callable[[list[Any]], Batch],
    examples: list[Any],
    real: Array,
    mask_key: Hashable,
    memory: Memory,
) -> Batch:
    remaining = iter(examples)
    filled = [next(remaining) if is_real else examples[-1] for is_real in real]
    if is_library_collator(collate_fn):
        return add_mask(collate_into(collate_fn, filled, memory), real, mask_key)
    return add_mask(collate_fn(filled), real, mask_key)
