import copy
import pickle
import threading

import numpy as np
import pytest

from prefetch import ArrayDataset, DataLoader
from tests.loader.support import ids, kinds, workers
from tests.support import read


@kinds
@workers
def test_batches_and_length(kind, workers):
    dataset = kind(5)
    loader = DataLoader(dataset, 2, num_workers=workers, processes=False)
    assert (len(loader), loader.batch_size, loader.dataset) == (3, 2, dataset)
    assert ids(loader) == [[0, 1], [2, 3], [4]]
    assert sorted(dataset.reads) == [0, 1, 2, 3, 4]
    assert (dataset.threads == {threading.current_thread()}) == (workers == 0)
    assert getattr(dataset, "bulk_reads", 3) == 3
    assert ids(DataLoader(dataset, 2, num_workers=workers, processes=False, drop_last=True)) == [
        [0, 1],
        [2, 3],
    ]
    padded = read(DataLoader(dataset, 3, num_workers=workers, processes=False, pad_last=True))
    assert padded == [{"i": [0, 1, 2], "mask": [1, 1, 1]}, {"i": [3, 4, 4], "mask": [1, 1, 0]}]
    assert (
        list(DataLoader(kind(0), 2, True, num_workers=workers, processes=False, pad_last=True))
        == []
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_loader_goes_on_from_the_same_epoch_by_itself(clone):
    loader = DataLoader(ArrayDataset({"x": np.arange(9)}), 4, True, num_workers=1, pad_last=True)
    list(loader)
    copied = clone(loader)
    assert [read(copied), read(copied)] == [read(loader), read(loader)]
    assert copied.dataset is not loader.dataset


def test_a_loader_takes_its_item_type_in_an_annotation():
    assert read(DataLoader[int]([1, 2], None)) == [1, 2]


def test_the_repr_gives_length_batch_size_order_and_workers():
    loaders = {
        "range, length=3, batch_size=4, order=shuffle, no workers": DataLoader(range(9), 4, True),
        "list, length=1, batch_size=None, order=batch_sampler, processes=2": DataLoader(
            [1], batch_sampler=[[0]], num_workers=2, collate_fn=sum
        ),
        "<genexpr>, batch_size=1, order=sequential, threads=auto": DataLoader(
            (i for i in [1]), num_workers="auto"
        ),
    }
    for text, loader in loaders.items():
        assert repr(loader) == f"<DataLoader {text}>"
