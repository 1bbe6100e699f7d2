"""A dataset of arrays, from which a batch is one gather per array."""

from typing import Any

import numpy as np

from prefetch._batch import leaves
from prefetch._batch.collate import Collate
from prefetch._batch.memory import ORDINARY, Memory
from prefetch._batch.tree import Path, describe, flatten, split
from prefetch._batch.types import Array, Batch


class ArrayDataset:
    """Examples that are the rows of arrays, in memory or memory-mapped.

    Examples:
        >>> dataset = prefetch.ArrayDataset({"x": np.eye(3), "name": ["a", "b", "c"]})
        >>> len(dataset), dataset[1]
        (3, {'x': array([0., 1., 0.]), 'name': 'b'})

    A `DataLoader` with no `transform` or `collate_fn` reads each batch with one gather per array.

    Args:
        tree: Arrays, or lists of strings, with one row per example. They are not copied.
            A list of such columns becomes a tuple.
    """

    def __init__(self, tree: Any) -> None:
        found: list[tuple[Path, Any]] = []
        self._length = leaves.Arrays(tree, "dataset").rows()
        self._build = flatten(_with_tuples(tree), leaves.is_leaf, found)
        self._columns = [_column(path, value, self._length) for path, value in found]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._build(iter([None if c is None else c[index] for c in self._columns]))

    def __repr__(self) -> str:
        return f"ArrayDataset({self._length} examples)"


def can_gather(dataset: Any) -> bool:
    """Whether `gather` gives what reading and collating each example would."""
    kind = type(dataset)
    plain = getattr(kind, "__getitem__", None) is ArrayDataset.__getitem__
    return plain and not hasattr(kind, "__getitems__")


def gather(dataset: ArrayDataset, indices: Array, memory: Memory = ORDINARY) -> Batch:
    return dataset._build(iter([_take(column, indices) for column in dataset._columns]))


def _with_tuples(value: Any) -> Any:
    """One row of a list of columns could be a list of numbers, which collates as one array."""
    if leaves.is_leaf(value) or (node := split(value)) is None:
        return value
    children = [_with_tuples(child) for child in node.children]
    return tuple(children) if type(value) is list else node.make(children)


def _column(path: Path, value: Any, rows: int) -> Any:
    array = leaves.as_array(value, path)
    if array is not None and array.ndim:
        return array if leaves.is_key(array) else np.asarray(array)
    sized = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
    if value is None or (sized and len(value) == rows):
        return value
    raise ValueError(
        f"{describe(path, 'dataset')} is a {type(value).__name__} that does not have {rows} "
        "rows. Give every field one row per example."
    )


def _take(column: Any, indices: np.ndarray[Any, Any]) -> Any:
    if column is None:
        return None
    if isinstance(column, np.ndarray) and leaves.is_numeric(column.dtype):
        # `take` is the faster, but first copies the whole of a strided array.
        contiguous = column.flags.c_contiguous and column.flags.aligned
        return column.take(indices, axis=0) if contiguous else column[indices]
    return Collate()([column[index] for index in indices])
