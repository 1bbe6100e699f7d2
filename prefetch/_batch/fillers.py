"""Finds the fillers in a collator's result: they are copies of one example, so equal rows.

Other rows may be equal by chance, so fields are heard in the order of how much they can tell.
"""

import collections
import enum
import itertools
from typing import NamedTuple

import numpy as np

from prefetch._batch.collated import Axis, Fields, content, is_inside, shape_of
from prefetch._batch.tracing import ExampleEnds, RowSplit, row_splits
from prefetch._types import Array, Path


class _Weight(enum.IntEnum):
    DOUBTFUL = 0  # The axis may as well be time.
    NUMBERS = 1  # Single numbers, which are often equal.
    TELLING = 2


class _Group(NamedTuple):
    """The only rows of a field that are equal and many enough."""

    weight: _Weight
    path: Path
    slots: Array


def find_real_rows(fields: Fields, ends: ExampleEnds, real: Array) -> Array | None:
    """The mask for a batch that was made of the examples in the `real` slots. None if unknown."""
    found = list(row_splits(fields, ends))
    expected = ~real
    expected[np.flatnonzero(real)[-1]] = True
    is_in_order = any(ends.are_in_order(reading.rows) for reading in found)
    groups = _groups(found, ends, int(expected.sum()))
    copies = _common_slots(groups, int(expected.sum()))
    if copies is None:
        return real if is_in_order else None
    is_exact = copies.sum() == expected.sum()
    if copies[expected].all():
        return real if is_exact or is_in_order or _are_equal(found, copies) else None
    weight = groups[0].weight
    is_shown = weight == _Weight.TELLING and is_exact
    is_shown = is_shown or (weight > _Weight.DOUBTFUL and _are_equal(found, copies))
    is_disputed = any(np.array_equal(group.slots, expected) for group in groups)
    if is_shown and not is_disputed:
        mask = np.ones(len(real), bool)
        mask[np.flatnonzero(copies)[-np.count_nonzero(~real) :]] = False
        return mask
    return real if is_in_order and weight < _Weight.TELLING else None


def movable_axes(fields: Fields, ends: ExampleEnds, mask: Array) -> set[Axis] | None:
    """The axis of examples of each field that is not a small constant. None if one is in doubt."""
    found = [reading for reading in row_splits(fields, ends) if reading.axis is not None]
    axes: set[Axis] = set()
    for path in sorted(fields, key=len):
        shape = shape_of(fields[path])
        if max(shape) < len(mask) or is_inside(path, {axis.path for axis in axes}):
            continue
        own = [reading for reading in found if reading.path == path]
        if len(own) != 1 or not _repeats_real_rows(own[0], mask):
            return None
        axes.add(Axis(path, len(shape), shape.index(len(mask))))
    return axes


def _repeats_real_rows(reading: RowSplit, mask: Array) -> bool:
    rows = list(map(content, reading.rows))
    return set(rows) == set(itertools.compress(rows, mask))


def _groups(found: list[RowSplit], ends: ExampleEnds, least: int) -> list[_Group]:
    """The weightiest comes first."""
    is_traced = [ends.are_all_in(reading.rows) for reading in found]
    traced = {reading.path for reading, is_it in zip(found, is_traced) if is_it}
    axes = collections.Counter(each.path for each in found if each.axis is not None)
    groups = []
    for reading, has_the_marks in zip(found, is_traced):
        if reading.path in traced and not has_the_marks:
            continue
        slots = _only_equal_rows(reading, least)
        if slots is None:
            continue
        if reading.axis is None or not (has_the_marks or axes[reading.path] == 1):
            weight = _Weight.DOUBTFUL
        elif has_the_marks or not np.isscalar(reading.rows[0]):
            weight = _Weight.TELLING
        else:
            weight = _Weight.NUMBERS
        groups.append(_Group(weight, reading.path, slots))
    paths = {group.path for group in groups}
    outermost = [group for group in groups if not is_inside(group.path, paths)]
    return sorted(outermost, key=lambda group: -group.weight)


def _only_equal_rows(reading: RowSplit, least: int) -> Array | None:
    rows = list(map(content, reading.rows))
    repeated = [row for row, times in collections.Counter(rows).items() if times >= least]
    if len(repeated) != 1 or len(set(rows)) == 1:
        return None
    return np.array([row == repeated[0] for row in rows])


def _common_slots(groups: list[_Group], least: int) -> Array | None:
    """None unless the weightiest agree. The others can only narrow down what those say."""
    if not groups:
        return None
    common = groups[0].slots
    for group in groups:
        if (common & group.slots).sum() >= least:
            common = common & group.slots
        elif group.weight == groups[0].weight:
            return None
    return common


def _are_equal(found: list[RowSplit], slots: Array) -> bool:
    """Whether these rows are equal in every field, so that any may be the real one."""
    varied = [reading for reading in found if reading.has_variety()]
    paths = {reading.path for reading in varied}
    equal = {
        reading.path
        for reading in varied
        if len({content(row) for row in itertools.compress(reading.rows, slots)}) == 1
    }
    return all(path in equal or is_inside(path, equal) for path in paths)
