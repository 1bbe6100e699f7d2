"""`processes=None`: processes for the user's code, threads for data, or else one thread."""

import os
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import ArrayDataset, Collate, ConcatDataset, DataLoader, Subset
from prefetch._processes import availability
from tests import light, support
from tests.light import Computed
from tests.loader.support import Records, ids
from tests.processes.support import flat, is_running
from tests.support import read

ARRAYS = ArrayDataset({"x": np.arange(4)})


class OwnReading(ArrayDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


class OwnList(list):
    pass


def uses_processes(dataset, **options):
    loader = DataLoader(dataset, **{"num_workers": 2, **options})
    return loader._checked.workers.processes


@pytest.mark.parametrize(
    "dataset", [ARRAYS, [1], range(4), np.arange(4), jnp.arange(4), Subset([1, 2], [0])], ids=repr
)
def test_data_is_read_by_threads_until_a_function_is_given(dataset):
    assert not uses_processes(dataset)
    assert not uses_processes(ConcatDataset([dataset, dataset]), collate_fn=Collate({"x": "skip"}))
    for name in ("transform", "collate_fn", "worker_init_fn"):
        assert uses_processes(dataset, **{name: print})
        assert not uses_processes(dataset, **{name: print}, processes=False)
        assert not uses_processes(dataset, **{name: print}, num_workers=0)


def test_a_dataset_class_is_read_by_processes_unless_it_is_iterable():
    for dataset in (Computed(4, abs), OwnReading(np.arange(4)), OwnList([1])):
        assert uses_processes(dataset) and uses_processes(ConcatDataset([ARRAYS, dataset]))
    assert not uses_processes(iter([1]), transform=print)


@pytest.mark.subprocess
def test_persistent_processes_get_the_dataset_anew_each_epoch():
    class Curriculum:
        level = 0

        def __init__(self):
            self.rows = np.full((4, 5000), 8.0)

        def __len__(self):
            return 4

        def __getitem__(self, i):
            self.rows[i] /= 2
            return self.rows[i, 0] + self.level + self.offset, os.getpid()

        def start(self, worker):
            self.offset = 100

    dataset = Curriculum()
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": dataset.start}
    loader = DataLoader(dataset, None, **options)
    pids = set()
    for dataset.level in range(3):
        values, its_pids = zip(*loader)
        assert values == (104 + dataset.level,) * 4
        pids.update(its_pids)
    assert len(pids - {os.getpid()}) == 2


@pytest.mark.subprocess
def test_what_cannot_be_pickled_is_read_by_one_thread_with_one_warning():
    dataset, messages, workers = Records(6), [], []
    dataset.connect = workers.append
    hooks = {"worker_recv_fn": messages.append, "worker_init_fn": dataset.connect}
    loader = DataLoader(dataset, 2, num_workers=3, **hooks)
    loader.send_to_worker("before")
    with pytest.warns(
        RuntimeWarning, match=r"one thread.*dataset\.lock.*processes=False"
    ) as caught:
        stream = iter(loader.repeat(2))
        assert ids(stream) == [[0, 1], [2, 3], [4, 5]] * 2
    loader.send_to_worker("after")
    assert (len(caught), messages, workers) == (1, ["before", "after"], [0, 0])
    assert len(dataset.threads) == 2 and threading.current_thread() not in dataset.threads
    assert max(stage.workers for stage in stream.report().stages) == 1
    with pytest.raises(TypeError, match=r"dataset\.lock"):
        list(DataLoader(Records(6), num_workers=1, processes=True))


@pytest.mark.subprocess
def test_a_dataset_that_comes_to_hold_a_device_array_moves_to_one_thread_and_its_processes_end():
    dataset = Computed(2, light.pid)
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    pids = flat(loader)
    dataset.table = jnp.ones(2)
    with pytest.warns(RuntimeWarning, match="one thread.*device array"):
        assert flat(loader) == [os.getpid()] * 2
    support.wait_until(lambda: not any(map(is_running, pids)))


def test_without_posix_one_thread_reads(monkeypatch):
    monkeypatch.setattr(availability, "os", type("Windows", (), {"name": "nt"}))
    with pytest.warns(RuntimeWarning, match="one thread.*Linux"):
        loader = DataLoader(Records(2), 2, num_workers=2)
    assert read(loader) == [{"i": [0, 1]}]
    with pytest.raises(NotImplementedError, match="processes=False"):
        DataLoader([1], processes=True)
