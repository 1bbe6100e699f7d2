import random
import threading
import time

import pytest

from prefetch import DataLoader, Pipeline
from prefetch._workers import self_sizing
from prefetch._workers.sizing import Sizer
from tests.light import Computed
from tests.support import read


def test_real_threads_grow_for_slow_reads_and_the_next_epoch_starts_from_there():
    def read_slowly(i):
        time.sleep(0.01)
        return i, local.worker

    local = threading.local()
    loader = DataLoader(
        Computed(10**6, read_slowly),
        50,
        num_workers="auto",
        processes=False,
        worker_init_fn=lambda worker: setattr(local, "worker", worker),
    )
    with iter(loader) as stream:
        for step, (indices, workers) in enumerate(stream):
            assert indices.tolist() == list(range(50 * step, 50 * step + 50))
            if size_of(stream) >= 16 and workers.max() >= 8:
                break
    with iter(loader) as stream:
        next(stream)
        assert size_of(stream) >= 16


def size_of(stream):
    return max(stage.workers for stage in stream.report().stages)


def test_a_pool_that_shrinks_and_grows_all_the_time_loses_and_repeats_nothing(monkeypatch):
    def observe(sizer, now):
        sizer.size = sizer.best = sizes.choice([1, 2, 3, 9])

    sizes = random.Random(0)
    monkeypatch.setattr(Sizer, "observe", observe)
    monkeypatch.setattr(self_sizing, "_LOOK_SECONDS", 0)
    numbers = Pipeline(range(3000))
    assert list(numbers.map(abs, workers="auto")) == list(range(3000))
    assert list(numbers.flat_map(lambda i: [i], workers="auto")) == list(range(3000))
    assert read(DataLoader(range(3000), 7, num_workers="auto")) == read(numbers.batch(7))


def test_an_error_in_starting_a_later_thread_is_not_lost():
    dataset = Computed(10**6, lambda i: time.sleep(0.005) or i)
    loader = DataLoader(
        dataset, None, num_workers="auto", processes=False, worker_init_fn=lambda w: 1 / (w - 5)
    )
    with pytest.raises(ZeroDivisionError):
        list(loader)
