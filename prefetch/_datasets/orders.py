"""Which row each example of nested subsets and joins is."""

import array
from typing import Any

import numpy as np

from prefetch._datasets import columns, subsets
from prefetch._interop import pytorch
from prefetch._types import Array

Order = range | Array  # The row of each example, among those of the innermost datasets end to end.


def innermost(dataset: Any) -> list[Any]:
    """The datasets that it reads, in order."""
    if subsets.is_subset(dataset) and _are_integers(dataset.indices):
        return innermost(dataset.dataset)
    if subsets.is_concatenation(dataset):
        return [inner for part in dataset.datasets for inner in innermost(part)]
    return [dataset]


def _are_integers(indices: Any) -> bool:
    if type(indices) in (list, tuple, range):
        return all(hasattr(first, "__index__") for first in indices[:1])
    if pytorch.is_tensor(indices):
        return bool(indices.ndim == 1 and pytorch.dtype_name(indices).startswith("int"))
    return isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind in "iu"


def order_of(dataset: Any) -> tuple[Order, int]:
    """Its order, and how many rows its innermost datasets have."""
    if subsets.is_subset(dataset):
        order, rows = order_of(dataset.dataset)
        return _select(order, dataset.indices), rows
    if not subsets.is_concatenation(dataset):
        return range(len(dataset)), len(dataset)
    parts = [order_of(part) for part in dataset.datasets]
    sizes = [len(order) for order, _ in parts]
    if np.cumsum(sizes).tolist() != list(dataset.cumulative_sizes):
        raise ValueError("A part of a ConcatDataset has changed its length. Join them again.")
    starts = np.cumsum([0, *(rows for _, rows in parts)]).tolist()
    if all(_is_all(*part) for part in parts):
        return range(starts[-1]), starts[-1]
    orders = [_as_array(order) + start for (order, _), start in zip(parts, starts)]
    return np.concatenate(orders), starts[-1]


def _select(order: Order, indices: Any) -> Order:
    if isinstance(indices, range) and 0 <= indices.start <= indices.stop <= len(order):
        return order[indices.start : indices.stop : indices.step]
    indices = _as_array(indices)
    columns.check_range(indices, len(order))
    if indices.size and indices.min() < 0:
        indices = indices % len(order)
    return rows_at(order, indices)


def rows_at(order: Order, indices: Array) -> Array:
    if not isinstance(order, range):
        return order.take(indices)
    if order.step != 1:
        indices = indices * order.step
    return indices + order.start if order.start else indices


def _is_all(order: Order, rows: int) -> bool:
    return isinstance(order, range) and order == range(rows)


def _as_array(indices: Any) -> Array:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    if isinstance(indices, list | tuple):  # NumPy would take longer, and cut floats short.
        return np.asarray(array.array("q", indices))
    if pytorch.is_tensor(indices):
        indices = pytorch.tensor_to_numpy(indices)
    return np.array(indices, np.int64)  # A copy, which stays as it was when it was checked.
