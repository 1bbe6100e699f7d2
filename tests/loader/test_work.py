import threading

import pytest

from prefetch import DataLoader
from tests import support
from tests.loader.support import Records
from tests.support import read


def test_the_workers_share_the_first_batch():
    barrier = threading.Barrier(4, timeout=support.LIMIT)
    loader = DataLoader(
        range(4), 4, num_workers=4, processes=False, transform=lambda x, _: (barrier.wait(), x)[1]
    )
    assert read(loader) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("workers", [0, 2])
def test_close_does_not_wait_for_the_rest_of_a_batch(workers):
    dataset = Records(10**6)
    with iter(DataLoader(dataset, 10**6, num_workers=workers, processes=False).prefetch()).start():
        support.wait_until(lambda: dataset.reads)
    assert not support.our_threads() and len(dataset.reads) < 10**6


@pytest.mark.parametrize(("workers", "factor", "ahead"), [(1, 1, 2), (1, 2, 2), (3, 2, 6)])
def test_look_ahead_is_bounded_and_a_message_reaches_the_batches_after_it(workers, factor, ahead):
    made, scale = [], [1]
    loader = DataLoader(
        range(1, 21),
        num_workers=workers,
        processes=False,
        prefetch_factor=factor,
        collate_fn=lambda one: (value := one[0] * scale[-1], made.append(value))[0],
        worker_recv_fn=scale.append,
    )
    stream = iter(loader)
    assert next(stream) == 1
    support.wait_until(lambda: len(made) == 1 + ahead)
    loader.send_to_worker(-1)
    assert list(stream) == [i if i <= 1 + ahead else -i for i in range(2, 21)]
    assert scale == [1, -1]


@pytest.mark.parametrize("iterable", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_worker_init_runs_once_on_each_worker_before_any_read(iterable, workers):
    local, calls = threading.local(), []

    def init(worker, name, *, scale):
        local.scale = scale
        calls.append((worker, name, threading.current_thread()))

    loader = DataLoader(
        (local.scale and i for i in range(6)) if iterable else range(6),
        num_workers=workers,
        processes=False,
        transform=lambda i, _: i * local.scale,
        worker_init_fn=init,
        worker_init_args=[(name,) for name in "abc"[:workers]],
        worker_init_kwargs=[{"scale": 2}] * workers,
    )
    assert read(loader) == [[2 * i] for i in range(6)]
    assert sorted(call[:2] for call in calls) == list(enumerate("abc"[:workers]))
    assert len({call[2] for call in calls}) == workers


def test_an_error_in_one_workers_init_is_never_lost():
    with pytest.raises(ZeroDivisionError):
        next(
            iter(
                DataLoader(
                    [1],
                    num_workers=5,
                    processes=False,
                    worker_init_fn=lambda worker: 1 / (worker - 4),
                )
            )
        )
