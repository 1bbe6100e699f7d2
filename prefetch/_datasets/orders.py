"""Maps the indices of nested subsets and concatenations to rows of the datasets inside them."""

import array
from typing import Any, NamedTuple

import numpy as np

from prefetch._datasets import stores, subsets
from prefetch._interop import pytorch
from prefetch._types import Array


class Order(NamedTuple):
    """Example `i` is row `lookup[positions[i]]`, or row `positions[i]` if there is no lookup."""

    positions: range
    lookup: "Array | _Concatenation | None" = None

    def take(self, indices: Array) -> Array:
        if self.positions.step != 1:
            indices = indices * self.positions.step
        if self.positions.start:
            indices = indices + self.positions.start
        return indices if self.lookup is None else self.lookup.take(indices)


class _Concatenation:
    """Orders end to end. It takes memory for each order, not for each example."""

    def __init__(self, parts: list[Order]) -> None:
        lengths = np.array([len(part.positions) for part in parts])
        self._ends = np.cumsum(lengths)
        self._steps = np.array([part.positions.step for part in parts])
        starts = np.array([part.positions.start for part in parts])
        self._origins = starts - (self._ends - lengths) * self._steps
        self._lookups = {id(part.lookup): part.lookup for part in parts}
        self._lookup_ids = np.array([id(part.lookup) for part in parts])

    def take(self, indices: Array) -> Array:
        which = self._ends.searchsorted(indices, "right")
        rows: Array = self._origins[which] + indices * self._steps[which]
        ids = self._lookup_ids[which]
        for each in set(ids.tolist()):
            if (lookup := self._lookups[each]) is not None:
                chosen = ids == each
                rows[chosen] = lookup.take(rows[chosen])
        return rows


def innermost(dataset: Any) -> list[Any]:
    """The distinct datasets whose examples it passes on unchanged."""
    return subsets.distinct_within([dataset], _parts_of)


def _parts_of(dataset: Any) -> list[Any] | None:
    if subsets.is_a(dataset, subsets.Subset) and _are_integers(dataset.indices):
        return [dataset.dataset]
    return dataset.datasets if subsets.is_a(dataset, subsets.ConcatDataset) else None


def _are_integers(indices: Any) -> bool:
    if type(indices) in (list, tuple, range):
        return all(hasattr(first, "__index__") for first in indices[:1])
    if pytorch.is_tensor(indices):
        return bool(indices.ndim == 1 and pytorch.dtype_name(indices).startswith("int"))
    return isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind in "iu"


def order_of(dataset: Any, known: dict[int, Order]) -> Order:
    """`known` has the order of each innermost dataset by id, and gains those of the rest."""
    if id(dataset) in known:
        return known[id(dataset)]
    if subsets.is_a(dataset, subsets.Subset):
        order = _select(order_of(dataset.dataset, known), dataset.indices)
    else:
        parts = [order_of(part, known) for part in dataset.datasets]
        if np.cumsum([len(x.positions) for x in parts]).tolist() != list(dataset.cumulative_sizes):
            raise ValueError("A part of a ConcatDataset has changed its length. Join them again.")
        order = _concatenate([part for part in parts if part.positions])
    known[id(dataset)] = order
    return order


def _select(order: Order, indices: Any) -> Order:
    positions = order.positions
    if not isinstance(indices, range):
        indices = _as_array(indices)
        stores.check_range(indices, len(positions))
        if indices.size and indices.min() < 0:
            indices = indices % len(positions)
        return Order(range(len(indices)), order.take(indices))
    if not indices:
        return Order(range(0))
    stores.check_range(indices, len(positions))
    if (indices[0] < 0) != (indices[-1] < 0):  # It wraps around, so it is two ranges.
        head = len(range(indices.start, 0 if indices.step > 0 else -1, indices.step))
        return _concatenate([_select(order, indices[:head]), _select(order, indices[head:])])
    start, step = positions[indices[0]], positions.step * indices.step
    return Order(range(start, start + step * len(indices), step), order.lookup)


def _concatenate(parts: list[Order]) -> Order:
    # One table for all arrays of indices, so that a batch takes one lookup however many there are.
    listed = [i for i, part in enumerate(parts) if isinstance(part.lookup, np.ndarray)]
    if len({id(parts[i].lookup) for i in listed}) > 1:
        rows = [parts[i].take(np.arange(len(parts[i].positions))) for i in listed]
        table = np.concatenate(rows)
        for i, positions in zip(listed, end_to_end(rows)):
            parts[i] = Order(positions, table)
    spans = end_to_end([part.positions for part in parts])
    whole = range(spans[-1].stop if spans else 0)
    if len({id(part.lookup) for part in parts}) == 1 and [x.positions for x in parts] == spans:
        return Order(whole, parts[0].lookup)
    return Order(whole, _Concatenation(parts) if parts else None)


def end_to_end(parts: list[Any]) -> list[range]:
    """The positions that each part takes in their concatenation."""
    ends = np.cumsum([0, *map(len, parts)]).tolist()
    return list(map(range, ends, ends[1:]))


def _as_array(indices: Any) -> Array:
    if isinstance(indices, list | tuple):  # NumPy would take longer, and truncate floats.
        return np.asarray(array.array("q", indices))
    if pytorch.is_tensor(indices):
        indices = pytorch.tensor_to_numpy(indices)
    return np.array(indices, np.int64)  # A copy, so that it cannot change after the range check.
