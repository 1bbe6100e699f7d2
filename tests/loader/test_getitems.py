import numpy as np
import pytest

from prefetch import DataLoader, Subset
from tests.loader.support import Bulk
from tests.support import read


def test_getitems_must_agree_with_its_indices_and_its_own_errors_are_kept():
    dataset = Bulk(4)
    for getitems, error, message in (
        (lambda indices: [{}], ValueError, "1 examples for 2 indices"),
        (lambda indices: {"i": indices, "j": [0]}, TypeError, "do not all have 2 rows"),
        (lambda indices: (0, 1), TypeError, "tuple of columns.*Return a list"),
        (set, TypeError, "gave a set. Return a list"),
        (lambda indices: 1 / 0, ZeroDivisionError, r"indices \[0, 1\]"),
    ):
        dataset.__getitems__ = getitems
        with pytest.raises(error, match=message):
            list(DataLoader(dataset, 2))
    dataset.__getitems__ = np.array
    assert read(DataLoader(dataset, 2, collate_fn=lambda batch: batch)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_getitems_may_return_columns(size):
    def batches(getitems, **options):
        dataset = Bulk(5)
        dataset.__getitems__ = getitems
        return read(DataLoader(dataset, size, **options))

    def columns(indices):
        return np.array(indices), -np.array(indices)

    pairs = [(i, -i) for i in range(5)]
    expected = read(DataLoader(pairs, size))
    assert batches(columns) == expected
    assert batches(columns, collate_fn=lambda given: given) == expected
    assert batches(lambda indices: [pairs[i] for i in indices]) == expected
    nested = batches(lambda indices: {"a": {"b": indices}}, transform=lambda x, _: x["a"]["b"])
    assert nested == [first for first, _ in expected]


class Forwarding:
    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, i):
        return -self.dataset[i]


class Numbers:
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return i

    def __getitems__(self, indices):
        return indices


class Inheriting(Numbers):
    def __getitem__(self, i):
        return -i


@pytest.mark.parametrize("dataset", [Forwarding(Numbers()), Inheriting()])
def test_a_getitems_that_would_bypass_a_getitem_is_not_used(dataset):
    assert read(DataLoader(dataset, 3)) == [[0, -1, -2]]
    assert read(DataLoader(Subset(dataset, [2, 1]), 3)) == [[-2, -1]]


def test_a_getitems_is_still_inherited_with_its_getitem():
    dataset = type("Renamed", (Bulk,), {})(4)
    assert len(list(DataLoader(dataset, 2))) == dataset.bulk_reads == 2
