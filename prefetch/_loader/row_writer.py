"""Collates a batch while it is read, by writing each example's arrays straight into their rows.

The dataset may reuse a buffer for its next record, so each example must be copied before then.
This makes the collation that one copy.
"""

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
    """For examples that are an array, or a flat tuple or dict of arrays and scalars.

    The first example sets the layout. Several threads may write, each to rows of its own.
    """

    def __init__(self, count: int, memory: Memory) -> None:
        self._count = count
        self._memory = memory
        self._lock = threading.Lock()
        self._kind: type | None = None  # Set last. `RowWriter` if the first example does not suit.
        self._keys: list[Any] = []
        self._columns: list[tuple[Any, Any, Any]] = []  # Each with its rows' shape and dtype.

    def write(self, row: int, example: Any) -> bool:
        """False if the example does not have the layout."""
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
                    return False
            elif type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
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
        arrays = [value for value in fields.values() if type(value) not in IMMUTABLE]
        with self._lock:
            if self._kind is not None:
                return
            if not arrays or not all(map(_is_plain_array, arrays)):
                self._kind = RowWriter
                return
            self._keys = list(fields)
            self._columns = [self._column_for(value) for value in fields.values()]
            self._kind = type(example)

    def _column_for(self, value: Any) -> tuple[Any, Any, Any]:
        if type(value) is not np.ndarray:
            return [None] * self._count, None, None
        column = self._memory.empty((self._count, *value.shape), value.dtype)
        return column, value.shape, value.dtype


def _is_plain_array(value: object) -> bool:
    if type(value) is not np.ndarray or marks.of(value).padding is not None:
        return False
    return value.dtype.kind in "biufc" and value.dtype.isnative and value.size > 0
