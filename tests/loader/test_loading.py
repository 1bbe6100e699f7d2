import threading

import pytest

from prefetch import DataLoader
from tests.support import Tracked, read


def test_an_iterable_dataset_is_read_once_by_one_thread():
    source = Tracked(10)
    assert read(DataLoader(source(), 4, num_workers=7)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert source.opened == len(source.threads) == 1


def test_a_worker_init_fn_that_may_split_the_data_needs_processes_to_be_given():
    class Split:
        local = threading.local()

        def __iter__(self):
            return iter(range(self.local.worker, 6, 2))

    def init(worker):
        Split.local.worker = worker

    options = {"num_workers": 2, "worker_init_fn": init}
    with pytest.raises(ValueError, match="processes=True.*processes=False"):
        list(DataLoader(Split(), 9, **options))
    assert read(DataLoader(Split(), 9, processes=False, **options)) == [[0, 2, 4]]
