"""Collates a batch while it is read, by writing each example's arrays straight into their rows.

The dataset may reuse a buffer for its next record, so each example must be copied before then.
This makes the collation that one copy.
"""

import contextlib
import sys
import threading
from typing import Any

from numpy import ndarray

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
        self._kind: Any = None  # Set last. `RowWriter` if the first example does not suit.
        self._is_bare = False  # Whether an example is one array, in no container.
        # Each field's key and column. For arrays or tensors, also their type, shape and dtype.
        self._fields: list[tuple[Any, Any, Any, Any, Any]] = []
        self._pair: tuple[Any, Any, Any, Any] | None = None

    def write(self, row: int, example: Any) -> bool:
        """False if the example does not have the layout."""
        if self._pair is not None and type(example) is tuple and len(example) == 2:
            # The usual (array, label) at two thirds of the cost of the loop below.
            arrays, shape, dtype, labels = self._pair
            array, label = example
            if type(array) is ndarray and type(label) in IMMUTABLE:
                if array.shape == shape and array.dtype is dtype:
                    arrays[row] = array
                    labels[row] = label
                    return True
        if type(example) is not self._kind:
            if self._kind is not None:
                return False
            self._lay_out(example)
            return self.write(row, example)
        if self._is_bare:
            example = (example,)
        elif len(example) != len(self._fields):
            return False
        try:
            for key, column, kind, shape, dtype in self._fields:
                value = example[key]
                if type(value) is kind:
                    if kind is not ndarray:
                        value = value.numpy()
                    if value.shape != shape or (value.dtype is not dtype and value.dtype != dtype):
                        return False
                elif kind is not None or type(value) not in IMMUTABLE:
                    if kind is not None or not _is_scalars(value):
                        return False
                    value = value.copy()
                column[row] = value
        except (KeyError, TypeError, RuntimeError):  # Other keys, or a tensor that has no view.
            return False
        # The first row gives the order of the keys, whichever thread came first.
        return row > 0 or type(example) is tuple or list(example) == [x[0] for x in self._fields]

    def example(self, row: int) -> Any:
        """One that was written, for a batch that must be collated the usual way after all."""
        return self._build(
            {key: x[row, ...] if kind else x[row] for key, x, kind, _, _ in self._fields}
        )

    def batch(self) -> Batch:
        """What `Collate()` gives, once every row has been written."""
        columns = {
            key: column if kind else collate_into(_COLLATE, column, self._memory, (key,))
            for key, column, kind, _, _ in self._fields
        }
        return self._build(columns)

    def _build(self, fields: dict[Any, Any]) -> Any:
        if self._kind is tuple:
            return tuple(fields.values())
        return fields[0] if self._is_bare else fields

    def _lay_out(self, example: Any) -> None:
        with self._lock:
            if self._kind is not None:
                return
            self._is_bare = type(example) not in (dict, tuple)
            values = [example] if self._is_bare else example
            fields = values if type(values) is dict else dict(enumerate(values))
            scalars = [] if self._is_bare else [x for x in fields.values() if _is_scalars(x)]
            arrays = [x for x in fields.values() if _as_plain_array(x) is not None]
            suits = 0 < len(scalars) + len(arrays) == len(fields)
            if suits:
                self._fields = [self._field(key, value) for key, value in fields.items()]
            if type(example) is tuple and [x[2] for x in self._fields] == [ndarray, None]:
                (_, arrays, _, shape, dtype), (_, labels, *_) = self._fields
                self._pair = arrays, shape, dtype, labels
            self._kind = type(example) if suits else RowWriter

    def _field(self, key: Any, value: Any) -> tuple[Any, Any, Any, Any, Any]:
        array = _as_plain_array(value)
        if array is None:
            return key, [None] * self._count, None, None, None
        column = self._memory.empty((self._count, *array.shape), array.dtype)
        return key, column, type(value), array.shape, array.dtype


def _is_scalars(value: Any) -> bool:
    """Whether it is a scalar or a list of scalars."""
    return IMMUTABLE.issuperset(map(type, value if type(value) is list else [value]))


def _as_plain_array(value: Any) -> Any:
    """None unless `Collate()` would only stack it."""
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot view every tensor.
            value = value.numpy()
    if type(value) is not ndarray or marks.of(value).padding is not None:
        return None
    return value if value.dtype.kind in "biufc" and value.dtype.isnative and value.size else None
