"""Remembers which arrays this library made as masks, lengths and segment ids.

They are known by identity, so they stay plain arrays and may go under any key. Library code that
copies, reshapes or pickles an array passes its mark on. What the user computes from one has none.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Mark(NamedTuple):
    """What the library knows about an array that it made.

    Attributes:
        padding: The value that means "padding" in a mask, in lengths or in segment ids.
        is_row_mask: Whether it is the mask of a batch's real rows.
        is_joined: Whether `Concat` joined it, so that its rows are not examples.
        list_axes: How many leading axes were added by collating the lists that it lies in.
    """

    padding: int | None = None
    is_row_mask: bool = False
    is_joined: bool = False
    list_axes: int = 0


UNMARKED = Mark()
ZERO_ON_PADDING = Mark(padding=0)
ROW_MASK = Mark(padding=0, is_row_mask=True)

# By id. An entry goes before its array's memory is freed, so no other array can inherit it.
_marks: dict[int, tuple[Mark, weakref.ref[Any]]] = {}


def put(array: T, mark: Mark) -> T:
    """Marks `array`. Its views share its padding value only if it owns its memory."""
    if mark is not UNMARKED:
        key = id(array)
        _marks[key] = mark, weakref.ref(array, partial(_marks.pop, key))
    return array


def of(value: object) -> Mark:
    entry = _marks.get(id(value))
    if entry is not None:
        return entry[0]
    entry = _marks.get(id(getattr(value, "base", None))) if _marks else None
    return UNMARKED if entry is None or entry[0].padding is None else Mark(*entry[0][:3])


def carry(original: object, copy: T) -> T:
    """Gives `copy`, an array, the mark of `original`."""
    return put(copy, of(original))


def reduce(array: Any) -> tuple[Any, ...] | None:
    """For a pickler's `reducer_override`. None if the NumPy array has no mark."""
    mark = of(array)
    if mark is UNMARKED:
        return None
    return _restore, (array.view() if mark.padding is None else array.copy(), mark)


def _restore(array: Any, mark: Mark) -> Any:
    return put(array if mark.padding is None else array.copy(), mark)
