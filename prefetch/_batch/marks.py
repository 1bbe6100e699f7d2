"""Remembers which arrays this library made as masks, lengths and segment ids.

They are known by identity, so they stay plain arrays and may go under any key. Library code that
copies, reshapes or pickles an array passes its mark on. What the user computes from one has none.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


class Mark(NamedTuple):
    """What the library knows about an array that it made.

    Attributes:
        padding: The value that means "padding" in a mask, in lengths or in segment ids.
        is_row_mask: Whether it is the mask of a batch's real rows.
        is_joined: Whether `Concat` joined it, so that its rows are not examples.
        lists: For a field of collated lists, how many lists lie around it. There is an entry for
            each leading axis that collation or `stack` has added.
    """

    padding: int | None = None
    is_row_mask: bool = False
    is_joined: bool = False
    lists: tuple[int, ...] = ()

    def stacked(self, lists: int) -> "Mark":
        """For a stack of such arrays, with that many lists around it."""
        return self._replace(lists=(lists, *self.lists)) if lists else self


UNMARKED = Mark()
ZERO_ON_PADDING = Mark(padding=0)
ROW_MASK = Mark(padding=0, is_row_mask=True)

# By id. An entry goes before its array's memory is freed, so no other array can inherit it.
_marks: dict[int, tuple[Mark, weakref.ref[Any]]] = {}


def put(array: T, mark: Mark) -> T:
    """Marks `array`. Its views share its padding value only if it owns its memory."""
    if mark != UNMARKED:
        key = id(array)
        _marks[key] = mark, weakref.ref(array, partial(_marks.pop, key))
    return array


def put_on_owner(array: Any, mark: Mark) -> Any:
    """Marks `array` and its future views, which takes a copy if it is a view itself."""
    is_view = mark.padding is not None and isinstance(getattr(array, "base", None), np.ndarray)
    return put(array.copy() if is_view else array, mark)


def of(value: object) -> Mark:
    entry = _marks.get(id(value))
    if entry is not None:
        return entry[0]
    entry = _marks.get(id(value.base)) if isinstance(value, np.ndarray) else None
    return UNMARKED if entry is None or entry[0].padding is None else Mark(*entry[0][:3])


def carry(original: object, copy: T) -> T:
    """Gives `copy`, an array, the mark of `original`."""
    mark = of(original)
    return copy if mark is UNMARKED else put(copy, mark)


def reduce(array: Any) -> tuple[Any, ...] | None:
    """For a pickler's `reducer_override`. None if the NumPy array has no mark."""
    mark = of(array)
    if mark is UNMARKED:
        return None
    return put_on_owner, (array.view() if mark.padding is None else array.copy(), mark)
