"""The options that `batch`, `bucket` and `DataLoader` share."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from prefetch import _checks
from prefetch._batch.collate import Collate, collate_into, is_library_collator
from prefetch._batch.limits import check_pad_last
from prefetch._batch.masking import Masker, with_fillers
from prefetch._batch.padding import add_mask
from prefetch._memory.memory import Memory
from prefetch._types import Array, Batch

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
        self._masker = Masker(self.collate_fn)

    def __call__(self, examples: list[Any], size: int, memory: Memory) -> Batch:
        if self.pad_last:
            check_pad_last(size)
            return self.padded(examples, np.arange(size) < len(examples), memory)
        return self.collate(examples, memory)

    def collate(self, examples: Any, memory: Memory) -> Batch:
        if self.fresh:
            return collate_into(self.collate_fn, examples, memory)
        return self.collate_fn(examples)

    def padded(self, examples: list[Any], real: Array, memory: Memory) -> Batch:
        """A batch of `len(real)` rows, with a mask that describes them.

        Args:
            examples: One for each true entry of `real`. If there is none, one to use as a filler.
            real: Which slots of the batch have an example.
            memory: Where the library's own collator writes.
        """
        if self.fresh:
            batch = collate_into(self.collate_fn, with_fillers(examples, real), memory)
        else:
            batch, real = self._masker.collate(examples, real)
        return add_mask(batch, real, self.mask_key)
