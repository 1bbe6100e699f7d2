import threading

import pytest

from prefetch import DataLoader
from tests.support import Tracked, read


def test_an_iterable_dataset_is_read_once_by_one_thread():
    source = Tracked(10)
    assert read(DataLoader(source(), 4, num_workers=7)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert source.opened == len(source.threads) == 1


def test_threads_warn_that_they_may_read_only_one_workers_part():
    class Split:
        local = threading.local()

        def __iter__(self):
            return iter(range(self.local.worker, 6, 2))

    def init(worker):
        Split.local.worker = worker

    with pytest.warns(RuntimeWarning, match="only one part.*processes=True") as caught:
        assert read(DataLoader(Split(), 9, num_workers=2, worker_init_fn=init)) == [[0, 2, 4]]
    assert [warning.filename for warning in caught] == [__file__]
