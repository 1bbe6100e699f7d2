import numpy as np
import pytest

from prefetch import DataLoader
from tests import support
from tests.loader.support import Records, ids, kinds, workers
from tests.support import Boom, read


def test_a_failing_collation_names_the_indices():
    with pytest.raises(ValueError, match=r"(?s)example 1.*indices \[2, 3\]"):
        list(DataLoader([[1], [1], [1], [1, 2]], 2))


@kinds
@workers
def test_max_errors_leaves_a_shorter_batch_or_a_masked_row(kind, workers):
    options = {
        "dataset": kind(7, {0, 2, 3, 6}),
        "batch_size": 2,
        "num_workers": workers,
        "processes": False,
    }
    stream = iter(DataLoader(**options, max_errors=4))
    assert ids(stream) == [[1], [4, 5]]
    assert sum(stage.skips for stage in stream.report().stages) == 4
    padded = read(DataLoader(**options, max_errors=4, pad_last=True))
    assert [batch["mask"] for batch in padded] == [[0, 1], [0, 0], [1, 1], [0, 0]]
    assert [batch["i"] for batch in padded] == [[1, 1], [1, 1], [4, 5], [1, 1]]
    with pytest.raises(Boom, match="index 6"):
        list(DataLoader(**options, max_errors=3))


def test_a_dataset_with_no_good_record_fails_with_its_own_error():
    dataset = Records(10**9, range(10**9))
    with pytest.raises(Boom):
        list(DataLoader(dataset, 2, max_errors=5, pad_last=True))
    assert len(dataset.reads) < 50


def test_an_iterable_whose_whole_batch_is_bad_gets_no_batch():
    loader = DataLoader(
        iter([0, 0, 1]), 2, transform=lambda x, _: 1 // x, max_errors=2, pad_last=True
    )
    assert read(loader) == [([1, 1], [1, 0])]


class Lazy:
    """It is decoded when it is turned into an array."""

    def __init__(self, i):
        self.i = i

    def __array__(self, dtype=None, copy=None):
        return np.array([10 // (self.i - 2) * 0 + self.i])


@workers
@pytest.mark.parametrize("collate_fn", [None, lambda lazy: np.stack([*map(np.asarray, lazy)])])
def test_max_errors_covers_a_record_that_fails_in_collation(collate_fn, workers, caplog):
    options = {
        "num_workers": workers,
        "processes": False,
        "collate_fn": collate_fn,
        "max_errors": 1,
    }
    dataset = [Lazy(i) for i in range(5)]
    assert read(DataLoader(dataset, 4, **options)) == [[[0], [1], [3]], [[4]]]
    assert "index 2" in caplog.text
    _, mask = next(iter(DataLoader(dataset, 4, pad_last=True, **options)))
    assert mask.tolist() == [1, 1, 0, 1]


def test_max_errors_does_not_cover_a_collator_that_is_itself_at_fault():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(8), 4, collate_fn=lambda _: 1 / 0, max_errors=99))
    with pytest.raises(ValueError, match="cannot be stacked"):
        list(DataLoader([[1], [1, 2]], 2, max_errors=99))


@workers
def test_max_errors_covers_an_iterable_that_can_go_on(workers):
    def build(numbers, most=2):
        return DataLoader(
            lambda: map((12).__floordiv__, numbers),
            2,
            num_workers=workers,
            processes=False,
            max_errors=most,
        )

    stream = iter(build([1, 0, 2, 3, 0, 4]))
    assert read(stream, 2) == [[12], [6, 4]]
    assert read(build([1, 0, 2, 3, 0, 4]).iterate(stream.state())) == read(stream) == [[3]]
    with pytest.raises(ZeroDivisionError, match="max_errors=1"):
        list(build([0, 0, 1], most=1))
    with pytest.raises(ZeroDivisionError, match="iterator has ended with it"):
        list(build([1, 0]))
    with pytest.raises(Boom, match="ended with it, as a generator does"):
        list(
            DataLoader(support.Tracked(9, 3), 2, num_workers=workers, processes=False, max_errors=9)
        )
