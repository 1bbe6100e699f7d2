"""The options that `batch`, `bucket` and `DataLoader` share."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from prefetch import _checks
from prefetch._batch.collate import Collate, collate_into, is_library_collator
from prefetch._batch.masking import collate_padded
from prefetch._batch.memory import Memory
from prefetch._batch.types import Array, Batch

CollateFn = Callable[[list[Any]], Batch]


class Batcher:
    """Makes one batch from its examples.

    Attributes:
        fresh: Whether every array in a batch is a new one, which no code of the user's has seen.
        masks: The key under which it adds a mask, if it does.
    """

    def __init__(
        self,
        collate_fn: CollateFn | None,
        drop_last: bool,
        pad_last: bool,
        mask_key: Hashable = None,
    ) -> None:
        _checks.function("collate_fn", collate_fn, optional=True)
        if drop_last and pad_last:
            raise ValueError("Pass drop_last=True or pad_last=True, not both.")
        if mask_key is not None and not pad_last:
            raise ValueError("mask_key has no effect without pad_last=True. Pass that too.")
        self.collate_fn: Any = Collate() if collate_fn is None else collate_fn
        self.drop_last = bool(drop_last)
        self.pad_last = bool(pad_last)
        self.mask_key = mask_key
        self.fresh = is_library_collator(self.collate_fn)
        self.masks = (mask_key,) if pad_last else ()

    def __call__(self, examples: list[Any], size: int, memory: Memory) -> Batch:
        if self.pad_last:
            return self.padded(examples, np.arange(size) < len(examples), memory)
        return self.collate(examples, memory)

    def collate(self, examples: Any, memory: Memory) -> Batch:
        if self.fresh:
            return collate_into(self.collate_fn, examples, memory)
        return self.collate_fn(examples)

    def padded(self, examples: list[Any], real: Array, memory: Memory) -> Batch:
        """A batch with a mask, whose `real` rows are `examples`."""
        return collate_padded(self.collate_fn, examples, real, self.mask_key, memory)
