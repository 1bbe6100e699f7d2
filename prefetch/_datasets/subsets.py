"""Datasets that are made of other datasets, and the rows that their indices lead to."""

import array
import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from prefetch._batch import foreign, tree
from prefetch._datasets import stores
from prefetch._datasets.stores import check_range
from prefetch._interop import pytorch
from prefetch._interop.iterating import check_indexable
from prefetch._interop.set_epoch import MadeOfDatasets
from prefetch._types import Array, Path


class Labelled:
    """A dataset that knows the column names, axis names and units of its fields."""

    _labels: dict[Path, str]


class Subset(MadeOfDatasets):
    """Some of a dataset's examples, in the order of `indices`.

    Examples:
        >>> dataset = prefetch.ArrayDataset(np.arange(10) * 10)
        >>> train = prefetch.Subset(dataset, range(7))
        >>> validation = prefetch.Subset(dataset, [9, 7, 8])
        >>> len(train), [batch.tolist() for batch in prefetch.DataLoader(validation, 2)]
        (7, [[90, 70], [80]])

    No example is copied. Over an `ArrayDataset`, also through other subsets and `ConcatDataset`,
    a batch is still one gather. The same holds for torch's classes of these names, whose indices
    are then read once, at the start of each epoch.

    `set_epoch` and `__getitems__` are passed on to a dataset that has them. Subsets of one dataset
    share its epoch.

    Args:
        dataset: Has `__len__` and `__getitem__`.
        indices: Integers, which may repeat or count from the end. They are copied.
    """

    def __init__(self, dataset: Any, indices: Iterable[int]) -> None:
        _check_dataset("dataset", dataset)
        self.dataset = dataset
        self.indices = _checked_indices(indices)
        if isinstance(dataset, Sized) and not isinstance(dataset, Mapping):
            check_range(self.indices, len(dataset))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.dataset[np.asarray(self.indices[index], np.int64)]
        if isinstance(index, list):
            return self.dataset[[int(self.indices[each]) for each in index]]
        return self.dataset[int(self.indices[index])]

    @property
    def __getitems__(self) -> Callable[[list[int]], Any] | None:
        """None unless the dataset has one."""
        return self._read_many if pytorch.has_getitems(self.dataset) else None

    def _read_many(self, indices: list[int]) -> Any:
        return self.dataset.__getitems__([int(self.indices[index]) for index in indices])

    def __repr__(self) -> str:
        return f"Subset({len(self)} examples)"

    def _parts(self) -> list[Any]:
        return distinct_within([self.dataset], _epoch_parts)


class ConcatDataset(MadeOfDatasets):
    """The examples of several datasets, one dataset after another.

    Examples:
        >>> parts = [prefetch.ArrayDataset(np.array(x)) for x in ([1, 2, 3], [4, 5])]
        >>> [batch.tolist() for batch in prefetch.DataLoader(prefetch.ConcatDataset(parts), 4)]
        [[1, 2, 3, 4], [5]]

    No example is copied. Over array datasets, also through `Subset`, a batch is still one gather
    if their fields have the same order, dtypes and shapes of rows. If not, or if any other kind
    of dataset is among them, the examples are read one by one.

    `set_epoch` is passed on to each dataset that has one.

    Args:
        datasets: One or more, each with `__len__` and `__getitem__`. Their lengths must not change.
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        is_one_dataset = hasattr(datasets, "__getitem__") and not hasattr(datasets, "__iter__")
        if is_one_dataset or isinstance(datasets, Mapping) or not isinstance(datasets, Iterable):
            raise TypeError(f"datasets must be a list of datasets, not {type(datasets).__name__}.")
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset needs a list of one or more datasets.")
        for i, dataset in enumerate(self.datasets):
            _check_dataset(f"datasets[{i}]", dataset)
        _check_labels(self.datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"The index is {index}, but there are {len(self)} examples.")
        index %= len(self)
        which = bisect.bisect_right(self.cumulative_sizes, index)
        start = self.cumulative_sizes[which - 1] if which else 0
        return self.datasets[which][index - start]

    def __repr__(self) -> str:
        return f"ConcatDataset({len(self)} examples)"

    def _parts(self) -> list[Any]:
        return distinct_within(self.datasets, _epoch_parts)


def distinct_within(datasets: list[Any], parts_of: Callable[[Any], list[Any] | None]) -> list[Any]:
    """The datasets at the bottom of a nesting. A shared part is visited once."""
    found, seen, pending = [], set(), datasets[::-1]
    while pending:
        dataset = pending.pop()
        if id(dataset) not in seen:
            seen.add(id(dataset))
            if (parts := parts_of(dataset)) is None:
                found.append(dataset)
            else:
                pending += reversed(parts)
    return found


def _epoch_parts(dataset: Any) -> list[Any] | None:
    if type(dataset) is Subset:
        return [dataset.dataset]
    return dataset.datasets if type(dataset) is ConcatDataset else None


def is_a(dataset: object, kind: type) -> bool:
    """Whether it reads as our class `kind` does, or as torch's class of that name."""
    return reads_as(dataset, kind) or reads_as(dataset, pytorch.data_class(kind.__name__))


def reads_as(dataset: object, kind: Any) -> bool:
    """Whether it is a `kind` that overrides neither `__getitem__` nor `__getitems__`."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__")
    )


def innermost_dataset(dataset: Any) -> object:
    """The dataset that a `Subset` reads."""
    while isinstance(dataset, (Subset, pytorch.data_class("Subset"))):
        dataset = dataset.dataset
    return dataset


def _check_labels(datasets: list[Any]) -> None:
    parts = map(innermost_dataset, datasets)
    labels = [part._labels if isinstance(part, Labelled) else {} for part in parts]
    for path in {path for each in labels for path in each}:
        name = tree.describe(path, "dataset")
        foreign.check_labels([each.get(path) for each in labels], name, "part")


def _check_dataset(name: str, dataset: object) -> None:
    if not hasattr(type(dataset), "__getitem__") or pytorch.is_iterable_dataset(dataset):
        raise TypeError(
            f"{name} is a {type(dataset).__name__}, which cannot be indexed. For an iterable, use "
            "a Pipeline, with take, skip or concat."
        )
    check_indexable(dataset)


def _checked_indices(indices: Any) -> range | Array:
    if isinstance(indices, range):
        return indices
    if np.ma.is_masked(indices):
        raise ValueError("indices has masked entries. To omit them, pass indices.compressed().")
    is_lazy = isinstance(indices, Iterable) and not hasattr(indices, "__array__")
    array = np.asarray(list(indices) if is_lazy else indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be a list of integers, not {array.dtype} of shape {array.shape}. "
            "For a mask, pass np.flatnonzero(mask)."
        )
    return array.astype(np.int64)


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
    return distinct_within([dataset], _parts_of)


def _parts_of(dataset: Any) -> list[Any] | None:
    if is_a(dataset, Subset) and _are_integers(dataset.indices):
        return [dataset.dataset]
    return dataset.datasets if is_a(dataset, ConcatDataset) else None


def _are_integers(indices: Any) -> bool:
    if type(indices) in (list, tuple, range):
        return all(hasattr(first, "__index__") for first in indices[:1])
    if pytorch.is_tensor(indices):
        return bool(indices.ndim == 1 and pytorch.dtype_name(indices).startswith("int"))
    is_array = isinstance(indices, np.ndarray) and not np.ma.is_masked(indices)
    return is_array and indices.ndim == 1 and indices.dtype.kind in "iu"


def order_of(dataset: Any, known: dict[int, Order]) -> Order:
    """`known` has the order of each innermost dataset by id, and gains those of the rest."""
    if id(dataset) in known:
        return known[id(dataset)]
    if is_a(dataset, Subset):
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
