"""Fills a short list of examples to a whole batch for a user's collator, and ends the real rows.

The collator is called once, and the mask is read from its result. It is called again only if that
proves that it drops examples, or that it has changed an object which the fillers share.
"""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from prefetch._batch import collated, dropping
from prefetch._batch.clones import Originals, copy_example
from prefetch._batch.collated import Axis, Fields
from prefetch._batch.copies import copy_writable
from prefetch._batch.dropping import Verdict
from prefetch._batch.fillers import find_real_rows, movable_axes
from prefetch._batch.tracing import ExampleEnds
from prefetch._errors import log_warning
from prefetch._types import Array, Batch, Collator

_MOST_SHAPES = 1024
_REMEDY = (
    "To pad after collation, which is always right, leave out pad_last and use "
    "batch(n).pad_and_mask(n), or loader.pad_and_mask(n)."
)
_UNKNOWN_ORDER = (
    "pad_last cannot tell where collate_fn puts the fillers of a short batch, so the mask is right "
    f"only if it drops no example and keeps them in order. {_REMEDY}"
)
_UNKNOWN_COUNT = (
    "pad_last cannot tell whether the result of collate_fn has a row for each example, so the mask "
    f"is right only if it drops none. {_REMEDY}"
)
_DROPS = (
    "collate_fn has dropped examples, so pad_last calls it again to find the rows that are left."
)
_CHANGES = (
    "collate_fn has changed an object that the fillers of a short batch share, so pad_last calls "
    "it again on copies."
)


class Masker:
    """One for each `collate_fn` of the user's."""

    def __init__(self, collate_fn: Collator) -> None:
        self._collate_fn = collate_fn
        self._whole_shapes: set[Hashable] = set()
        self._axes: dict[frozenset[Axis], set[Axis]] = {}
        self._said: set[str] = set()

    def collate(self, examples: list[Any], real: Array) -> tuple[Batch, Array]:
        """The batch and its mask. The arguments are those of `Batcher.padded`."""
        slots = real if real.any() else _first(1, len(real))
        if slots.all():
            batch, mask = self._collate_whole(examples)
        else:
            batch, mask = self._collate_short(examples, slots)
        return batch, mask & real.any()

    def _collate_whole(self, examples: list[Any]) -> tuple[Batch, Array]:
        size = len(examples)
        mask = np.ones(size, bool)
        # Collators often pop a key.
        intact = [dict(example) if type(example) is dict else example for example in examples]
        batch = self._collate_fn(list(examples))
        fields = collated.fields_of(batch)
        if dropping.has_plain_rows(fields, size):
            return batch, mask
        shapes = (size, *collated.axis_lengths(fields).items())
        if shapes in self._whole_shapes:
            return batch, mask
        verdict = dropping.verdict_on(fields, ExampleEnds(intact))
        if verdict is Verdict.DROPPED:
            batch = copy_writable(batch)  # The collator may refill one buffer.
            axes, rows = self._find_kept(intact, fields)
            if axes and rows < size:
                return _refill(batch, axes, rows, size)
            verdict = Verdict.WHOLE if axes else Verdict.UNKNOWN
        elif len(self._whole_shapes) < _MOST_SHAPES:
            self._whole_shapes.add(shapes)
        if verdict is Verdict.UNKNOWN:
            self._warn(_UNKNOWN_COUNT)
        return batch, mask

    def _collate_short(self, examples: list[Any], real: Array) -> tuple[Batch, Array]:
        size = len(real)
        ends = ExampleEnds(with_fillers(examples, real))
        originals = Originals(examples)
        batch = self._collate_filled(examples, originals, real)
        fields = collated.fields_of(batch)
        is_plain = dropping.has_plain_rows(fields, size)
        verdict = Verdict.WHOLE if is_plain else dropping.verdict_on(fields, ends)
        if verdict is Verdict.DROPPED:
            batch = copy_writable(batch)
            fields = collated.fields_of(batch)
            axes, rows = self._find_kept(originals.copies(), fields)
            if axes and rows < size:
                if rows:  # Some of them may be fillers.
                    batch = self._collate_fn(originals.copies())
                    rows = _most_rows(collated.fields_of(batch), axes)
                return _refill(batch, axes, rows, size)
        is_alone = len(examples) == 1 and verdict is Verdict.WHOLE
        mask = real if is_alone else find_real_rows(fields, ends, real)
        if mask is None:
            self._warn(_UNKNOWN_ORDER)
        if mask is None or np.array_equal(mask, real):
            return batch, real
        # The real rows come first, as with any other collator, wherever they can all be moved.
        movable = None if collated.has_joined_field(batch) else movable_axes(fields, ends, mask)
        if movable is None:
            return batch, mask
        return collated.take_along(batch, movable, np.flatnonzero(mask)[_sources(real)]), real

    def _collate_filled(self, examples: list[Any], originals: Originals, real: Array) -> Batch:
        fillers = [copy_example(examples[-1]) for _ in range(len(real) - len(examples))]
        try:
            batch = self._collate_fn(_in_slots(examples + fillers, real))
            if not originals.has_last_changed():
                return batch
        except Exception:
            if not originals.has_last_changed():
                raise
        self._log(_CHANGES)
        return self._collate_fn(_in_slots(originals.copies(len(real)), real))

    def _find_kept(self, examples: list[Any], fields: Fields) -> tuple[set[Axis], int]:
        """The axes along which the examples lie, if any do, and how many examples are left."""
        lengths = collated.axis_lengths(fields)
        layout = frozenset(lengths)
        if layout not in self._axes:
            self._log(_DROPS)
            axes = dropping.find_axes(self._collate_fn, examples, lengths)
            if axes is None and (axes := dropping.axes_of_no_example(fields)):
                return axes, 0
            self._axes[layout] = axes
        rows = _most_rows(fields, self._axes[layout])
        return {axis for axis in self._axes[layout] if lengths[axis] == rows}, rows

    def _warn(self, message: str) -> None:
        if message not in self._said:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._said.add(message)

    def _log(self, message: str) -> None:
        if message not in self._said:
            log_warning(f"{message} {_REMEDY}")
            self._said.add(message)


def with_fillers(examples: list[Any], real: Array) -> list[Any]:
    """The examples in the `real` slots, and the last of them in the others."""
    if len(examples) == len(real):
        return examples
    return [examples[source] for source in _sources(real)]


def _in_slots(examples: list[Any], real: Array) -> list[Any]:
    """The first of them go to the `real` slots, and the rest to the others."""
    first = iter(examples)
    rest = iter(examples[np.count_nonzero(real) :])
    return [next(first if is_real else rest) for is_real in real]


def _most_rows(fields: Fields, axes: set[Axis]) -> int:
    lengths = collated.axis_lengths(fields)
    return max((lengths.get(axis, 0) for axis in axes), default=0)


def _refill(batch: Batch, axes: set[Axis], rows: int, size: int) -> tuple[Batch, Array]:
    mask = _first(rows, size)
    return collated.take_along(batch, axes, _sources(mask)), mask


def _sources(real: Array) -> Array:
    """For each slot, which of the real rows goes there."""
    return np.where(real, np.cumsum(real) - 1, -1)


def _first(count: int, size: int) -> Array:
    return np.arange(size) < count
