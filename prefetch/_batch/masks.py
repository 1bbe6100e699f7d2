"""Finds the masks that earlier stages have added to a batch, so that a filler can zero them."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.padding import DEFAULT_MASK_KEY
from prefetch._interop import lazy_jax
from prefetch._types import AnyArray, Batch, Path

# What the stages have done, in order: each entry is a `mask_key`, or a `Zipped`.
Masks = tuple[Hashable, ...]


class Zipped(NamedTuple):
    """The batch became a tuple, each part with masks of its own."""

    parts: tuple[Masks, ...]

    def could_be(self, batch: tuple[Batch, ...]) -> bool:
        """False if the user's code has made another tuple of it."""
        masked = (part for part, own in zip(batch, self.parts) if own)
        has_room_for_masks = all(isinstance(part, Mapping | tuple) for part in masked)
        return len(batch) == len(self.parts) and has_room_for_masks


def find_masks(batch: Batch, arrays: Arrays, masks: Masks) -> list[Leaf]:
    """The user's code may have moved them since, so one that is known only by place is checked."""
    named = dict(_paths(batch, masks))
    found = [leaf for leaf in arrays.leaves if leaf.path in named]
    if not any(named[leaf.path] for leaf in found):
        for leaf in found:
            if not _is_binary(leaf.array):
                warnings.warn(
                    f"{leaf.name} is taken for the mask, and zeroed in the batches that are added "
                    "as fillers, but it holds other values than 0 and 1. If it is not the mask, "
                    "examples count twice. Keep the mask last in the pair, or put it in a dict.",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return found


def _paths(batch: Batch, masks: Masks) -> Iterator[tuple[Path, bool]]:
    """Where a mask would be, and whether a key says so."""
    if isinstance(batch, Mapping):
        for key in list(_keys(masks)) or [None]:
            yield (DEFAULT_MASK_KEY if key is None else key,), True
    # Without a stage that pads, the second of a pair is as likely to be the labels.
    elif masks and type(batch) is tuple:
        last = masks[-1]
        if isinstance(last, Zipped) and last.could_be(batch):
            for place, own in enumerate(last.parts):
                yield from _within(batch, place, own)
        elif len(batch) == 2:
            yield (1,), False
            if len(masks) > 1:
                yield from _within(batch, 0, masks[:-1])
        for place, part in enumerate(batch):
            if isinstance(part, Mapping):
                yield from _within(batch, place, masks)


def _within(batch: Batch, place: int, masks: Masks) -> Iterator[tuple[Path, bool]]:
    return (((place, *path), is_named) for path, is_named in _paths(batch[place], masks))


def _keys(masks: Masks) -> Iterator[Hashable]:
    for entry in masks:
        if isinstance(entry, Zipped):
            for part in entry.parts:
                yield from _keys(part)
        else:
            yield entry


def _is_binary(array: AnyArray) -> bool:
    if lazy_jax.is_array(array):
        with lazy_jax.module().transfer_guard("allow"):
            array = np.asarray(array.addressable_shards[0].data)
    return bool(((array == 0) | (array == 1)).all())
