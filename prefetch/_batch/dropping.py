"""Tells from a collator's result whether it has dropped examples, and then finds their axes."""

import enum
from typing import Any

import numpy as np

from prefetch._batch import collated
from prefetch._batch.clones import copy_example
from prefetch._batch.collated import Axis, Fields, is_inside, shape_of
from prefetch._batch.tracing import ExampleEnds, row_splits, rows_along
from prefetch._types import Collator, Shape

_BEYOND_CHANCE = 3  # Examples whose values are found along one axis.
_ENOUGH_EXAMPLES = 4


class Verdict(enum.Enum):
    WHOLE = enum.auto()
    DROPPED = enum.auto()
    UNKNOWN = enum.auto()


def has_plain_rows(fields: Fields, count: int) -> bool:
    """Whether every field has `count` rows, and they share no shorter axis that may be examples."""
    shapes = _shapes(fields)
    if any(shape[0] != count for shape in shapes):
        return False
    return not shapes or min(set.intersection(*map(set, shapes))) == count


def verdict_on(fields: Fields, ends: ExampleEnds) -> Verdict:
    """Whether the result of collating the examples that have these ends holds them all."""
    fields = _without_insides_of_examples(fields, ends)
    found = list(row_splits(fields, ends))
    if any(ends.are_all_in(reading.rows) for reading in found):
        return Verdict.WHOLE
    shapes = _shapes(fields)
    shown = _examples_by_short_length(fields, ends)
    by_rows = [each for each in found if each.axis in (0, None) and not each.is_doubtful]
    # Single numbers may be a constant, but an array for each example takes much to refute.
    if any(shape_of(each.rows[0]) and each.has_variety() for each in by_rows):
        shared = [length for length in shown if all(length in shape for shape in shapes)]
        is_refuted = any(shown[length] >= _BEYOND_CHANCE for length in shared)
        return Verdict.DROPPED if is_refuted else Verdict.WHOLE
    if any(shown.values()) or _is_empty(shapes):
        return Verdict.DROPPED
    if by_rows or all(min(shape) >= ends.count for shape in shapes):
        return Verdict.WHOLE
    if not found and _has_fewer_rows(shapes, ends.count):
        return Verdict.DROPPED
    is_time_major = found and any(shape[0] > ends.count for shape in shapes)
    return Verdict.WHOLE if is_time_major else Verdict.UNKNOWN


def find_axes(
    collate_fn: Collator, examples: list[Any], lengths: dict[Axis, int]
) -> set[Axis] | None:
    """The axes that have one entry for one example, and two for that example twice.

    None if no example makes any axis grow.
    """

    def lengths_for(*given: Any) -> dict[Axis, int]:
        batch = collate_fn(list(map(copy_example, given)))
        return collated.axis_lengths(collated.fields_of(batch))

    found: list[set[Axis]] = []
    for example in examples:
        try:
            one = lengths_for(example)
            two = lengths_for(example, example)
        except Exception:  # Perhaps it dropped this one, and had nothing left to stack.
            continue
        if one == two:
            continue
        found.append({axis for axis in lengths if (one.get(axis), two.get(axis)) == (1, 2)})
        # Joined sequences pass for rows until an example is longer than one.
        is_agreed = len({lengths[axis] for axis in set.intersection(*found)}) <= 1
        if is_agreed or len(found) == _ENOUGH_EXAMPLES:
            break
    return set.intersection(*found) if found else None


def axes_of_no_example(fields: Fields) -> set[Axis]:
    """For a collator that has dropped everything: its empty axes, or else its one dummy row."""
    lengths = collated.axis_lengths(fields)
    empty = [axis for axis, length in lengths.items() if not length]
    if empty:
        return set({axis.path: axis for axis in reversed(empty)}.values())
    if all(shape[0] == 1 for shape in _shapes(fields)):
        return {axis for axis, length in lengths.items() if (axis.number, length) == (0, 1)}
    return set()


def _shapes(fields: Fields) -> list[Shape]:
    """Less that of a tuple which only holds the other fields."""
    is_container = len(fields) > 1 and isinstance(fields.get(()), tuple)
    return [shape_of(field) for path, field in fields.items() if path or not is_container]


def _without_insides_of_examples(fields: Fields, ends: ExampleEnds) -> Fields:
    """In a list that has an entry for each example, the lengths inside an entry say nothing."""
    lists = {
        path
        for path, field in fields.items()
        if isinstance(field, list | tuple) and len(field) < ends.count
        if ends.count_in(field) > 1
    }
    return {path: field for path, field in fields.items() if not is_inside(path, lists)}


def _examples_by_short_length(fields: Fields, ends: ExampleEnds) -> dict[int, int]:
    """For each length under the number of examples, the most that an axis of that length shows."""
    shown: dict[int, int] = {}
    for axis, length in collated.axis_lengths(fields).items():
        if not 0 < length < ends.count:
            continue
        array = collated.as_numpy(fields[axis.path])
        # 0, 1, 2 and so on are in many a batch, whatever its examples.
        if array.dtype == object or not np.array_equal(array, np.arange(length)):
            found = ends.count_in(rows_along(array, axis.number))
            shown[length] = max(found, shown.get(length, 0))
    return shown


def _is_empty(shapes: list[Shape]) -> bool:
    """Whether nothing is left but constants."""
    has_data = any(len(shape) > 1 and 0 not in shape for shape in shapes)
    return not has_data and any(0 in shape for shape in shapes)


def _has_fewer_rows(shapes: list[Shape], count: int) -> bool:
    """One row of many values does not count, since that is how examples are packed."""
    if any(len(shape) == 1 and shape[0] < count for shape in shapes):
        return True
    return all(1 < shape[0] < count for shape in shapes)
