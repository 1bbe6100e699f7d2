"""Collates a batch while it is read, by writing each example's arrays straight into their rows.

The dataset may reuse a buffer for its next record, so each example must be copied before then.
This makes the collation that one copy.
"""

import sys
import threading
from typing import Any

import numpy as np

from prefetch._batch import marks
from prefetch._batch.collate import Collate, collate_into
from prefetch._batch.ownership import IMMUTABLE
from prefetch._memory.memory import Memory
from prefetch._types import Batch

_COLLATE = Collate()


class RowWriter:
    """For examples that are an array, or a tuple or dict of arrays, scalars and lists of scalars.

    The first example sets the layout. Several threads may write, each to rows of its own.
    """

    def __init__(self, count: int, memory: Memory) -> None:
        self._count = count
        self._memory = memory
        self._lock = threading.Lock()
        self._kind: type | None = None  # Set last. `RowWriter` if the first example does not suit.
        self._keys: list[Any] = []
        self._pair: tuple[Any, Any, Any, Any] | None = None
        self._columns: list[tuple[Any, Any, Any]] = []  # Each with its rows' shape and dtype.

    def write(self, row: int, example: Any) -> bool:
        """False if the example does not have the layout."""
        if self._pair is not None and type(example) is tuple and len(example) == 2:
            # The usual (array, label) at half the cost of the loop below.
            arrays, shape, dtype, labels = self._pair
            array, label = example
            if type(array) is np.ndarray and type(label) in IMMUTABLE:
                if array.shape == shape and array.dtype is dtype:
                    arrays[row] = array
                    labels[row] = label
                    return True
        if self._kind is None:
            self._lay_out(example)
        kind = type(example)
        if kind is not self._kind:
            return False
        if kind is tuple:
            values: Any = example
        elif kind is not dict:
            values = (example,)
        else:
            values = example.values() if list(example) == self._keys else ()
        if len(values) != len(self._columns):
            return False
        for value, (column, shape, dtype) in zip(values, self._columns):
            if shape is None:
                if type(value) not in IMMUTABLE:
                    if not _is_flat_list(value):
                        return False
                    value = value.copy()
            else:
                if type(value) is not np.ndarray and (value := _tensor_as_array(value)) is None:
                    return False
                if value.shape != shape or value.dtype != dtype:
                    return False
            column[row] = value
        return True

    def example(self, row: int) -> Any:
        """One that was written, for a batch that must be collated the usual way after all."""
        return self._build(
            [x[row] if shape is None else x[row, ...] for x, shape, _ in self._columns]
        )

    def batch(self) -> Batch:
        """What `Collate()` gives, once every row has been written."""
        return self._build(
            [
                collate_into(_COLLATE, column, self._memory, (key,)) if shape is None else column
                for key, (column, shape, _) in zip(self._keys, self._columns)
            ]
        )

    def _build(self, values: list[Any]) -> Any:
        if self._kind is dict:
            return dict(zip(self._keys, values))
        return tuple(values) if self._kind is tuple else values[0]

    def _lay_out(self, example: Any) -> None:
        if type(example) is dict:
            fields = example
        else:
            fields = dict(enumerate(example if type(example) is tuple else [example]))
        mutable = [value for value in fields.values() if type(value) not in IMMUTABLE]
        suits = all(_is_flat_list(value) or _as_plain_array(value) is not None for value in mutable)
        with self._lock:
            if self._kind is not None:
                return
            if not (mutable and suits) or type(example) is list:
                self._kind = RowWriter
                return
            self._keys = list(fields)
            self._columns = [self._column_for(value) for value in fields.values()]
            if type(example) is tuple and len(example) == 2 and self._columns[1][1] is None:
                self._pair = (*self._columns[0], self._columns[1][0])
            self._kind = type(example)

    def _column_for(self, value: Any) -> tuple[Any, Any, Any]:
        array = _as_plain_array(value)
        if array is None:
            return [None] * self._count, None, None
        return (
            self._memory.empty((self._count, *array.shape), array.dtype),
            array.shape,
            array.dtype,
        )


def _is_flat_list(value: Any) -> bool:
    return type(value) is list and IMMUTABLE.issuperset(map(type, value))


def _tensor_as_array(value: Any) -> Any:
    """None unless it is a tensor that NumPy can view."""
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):
        return None


def _as_plain_array(value: Any) -> Any:
    """None unless `Collate()` would only stack it."""
    array = value if type(value) is np.ndarray else _tensor_as_array(value)
    if array is None or marks.of(array).padding is not None:
        return None
    return array if array.dtype.kind in "biufc" and array.dtype.isnative and array.size else None
