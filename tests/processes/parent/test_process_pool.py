import copy
import gc
import os
from unittest import mock

import numpy as np
import pytest

from prefetch._processes.parent import launch
from prefetch._processes.parent.process_pool import ProcessPool
from prefetch._processes.wire.protocol import Status
from tests import light, support
from tests.light import Computed
from tests.processes.support import flat, is_running, linux, loader, pids_in
from tests.support import read


@pytest.mark.subprocess
def test_persistent_processes_outlive_a_dropped_pass_and_end_with_the_pipeline():
    batches = loader(Computed(10**6, light.pid), 2, persistent_workers=True)
    with support.no_gc():
        pids = {pid for _ in range(5) for pid in flat(batches.take(20))}
        pids.update(next(iter(batches)), next(iter(batches)))
        support.assert_threads_end()
        assert len(pids) == 2 and all(map(is_running, pids))
        del batches
        assert not any(map(is_running, pids))


def test_a_pass_waits_for_processes_that_are_in_the_middle_of_being_given_back():
    pool = ProcessPool()
    with pool.lease(lambda: True) as group:
        lock, group.in_use = group.in_use, mock.Mock()  # Released only once somebody waits for it.
    group.in_use.acquire = lambda timeout: timeout > 0
    try:
        with pool.lease(lambda: False) as leased:
            assert leased is group
    finally:
        group.in_use = lock
        lock.release()


@pytest.mark.subprocess
@linux
def test_no_descriptor_or_shared_memory_is_left():
    def held():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:prefetch")

    gc.collect()
    before = held()
    batches = loader(Computed(64, light.image), 8)
    assert len(read(batches.repeat(2))) == 16 and held() > before
    support.assert_threads_end()
    del batches
    assert held() == before


@pytest.mark.subprocess
@pytest.mark.parametrize("late", [False, True], ids=["at once", "worker answers late"])
def test_a_timeout_shows_the_stuck_worker_and_close_kills_it(late, tmp_path, monkeypatch):
    unsent, text, kill = [], Status.text, os.kill

    def send_after_a_look(status):
        seen = text(status)
        while unsent:
            kill(pid, unsent.pop())
        return seen

    monkeypatch.setattr(launch, "_STACK_POLLS", 10_000)
    if late:
        monkeypatch.setattr(os, "kill", lambda _, sent: unsent.append(sent))
        monkeypatch.setattr(Status, "text", send_after_a_look)
    batches = loader(Computed(1, lambda i: light.hang(tmp_path, True)), workers=1, timeout=0.05)
    stream = iter(batches).start()
    (pid,) = pids_in(tmp_path, 1)
    with pytest.raises(TimeoutError, match=rf"(?s)process {pid} is at.*in hang"):
        next(stream)
    stream.close()
    assert not is_running(pid)


@pytest.mark.subprocess
def test_a_forked_child_neither_kills_nor_uses_its_parents_workers():
    support.script("""
        import os, sys, warnings, prefetch
        from tests import light
        warnings.simplefilter("ignore")
        loader = prefetch.DataLoader(light.Computed(1, light.origin), processes=True)
        (before,) = loader
        if os.fork() == 0:
            (own,) = loader
            del loader
            os._exit(int(own[0] == before[0]))
        assert os.wait()[1] == 0
        assert list(loader) == [before]
    """)


@pytest.mark.subprocess
def test_persistent_copies_are_told_the_epoch():
    class Seeded:
        seed = 100

        def set_epoch(self, epoch):
            self.seed = 100 + epoch

        def __len__(self):
            return 1

        def __getitem__(self, i):
            return self.seed

    batches = loader(Seeded(), workers=1, persistent_workers=True)
    assert [flat(batches.iterate(epoch=n)) for n in (0, 5, 2)] == [[100], [105], [102]]


@pytest.mark.subprocess
@pytest.mark.parametrize("persistent", [False, True])
def test_each_epoch_starts_from_the_parents_dataset_unless_workers_persist(persistent):
    class Halved:
        offset = 0

        def __init__(self):
            self.rows = np.full((2, 5000), 8.0)

        def __len__(self):
            return 2

        def __getitem__(self, i):
            self.rows[i] /= 2
            return self.rows[i, 0] + self.offset, light.origin(i)

    dataset = Halved()
    batches = loader(dataset, 2, 1, persistent_workers=persistent)
    ((first, pids),) = read(batches)
    Halved.offset = 100
    dataset.rows[1] = 16
    assert first == [4, 4] and dataset.rows[0, 0] == 8
    assert read(batches) == [([2, 2] if persistent else [104, 108], pids)]


@pytest.mark.subprocess
def test_passes_at_the_same_time_and_copies_have_processes_of_their_own():
    batches = loader(Computed(30, light.origin), workers=1)
    pids = {tuple(pair) for pair in zip(*map(flat, zip(*zip(batches, batches))))}
    ((one, other),) = pids
    assert one != other and set(flat(batches)) <= {one, other}
    assert read(copy.deepcopy(batches), 0) == []
