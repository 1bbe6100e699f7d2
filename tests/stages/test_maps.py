import threading
import traceback

import pytest

from prefetch import DataLoader, Pipeline
from tests import support
from tests.runtime.support import fail
from tests.support import Boom, Tracked


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", [Boom, KeyboardInterrupt, SystemExit])
def test_an_error_in_a_mapped_function_comes_after_the_items_before_it(workers, kind):
    error, got = kind(), []
    stream = iter(Pipeline(range(99)).map(lambda x: fail(error) if x == 5 else x, workers=workers))
    with pytest.raises(kind) as caught:
        got.extend(stream)
    assert got == [0, 1, 2, 3, 4] and caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


def test_a_later_error_waits_for_an_earlier_slow_item():
    failed = threading.Event()

    def fn(x):
        if x == 1:
            failed.set()
            raise Boom
        return failed.wait(support.LIMIT)

    stream = iter(Pipeline(range(2)).map(fn, workers=2))
    assert next(stream) is True
    with pytest.raises(Boom):
        next(stream)


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(stop).prefetch(),
        Pipeline([1]).map(stop),
        Pipeline([1]).map(stop, workers=2),
        Pipeline([1]).random_map(stop),
        Pipeline([1]).filter(stop),
        Pipeline([1]).batch(1, collate_fn=stop),
        Pipeline([1]).bucket(stop, [1], 1),
        DataLoader([1], transform=stop),
        DataLoader([1], collate_fn=stop, num_workers=1, processes=False),
        DataLoader([1], worker_init_fn=stop, num_workers=1, processes=False),
        DataLoader(lambda: [1], worker_init_fn=stop, num_workers=1, processes=False),
    ],
    ids=repr,
)
def test_stop_iteration_from_a_function_is_not_an_end(pipeline):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pipeline)


def test_close_stops_a_filter_that_never_yields():
    source = Tracked(10**12)
    stream = iter(Pipeline(source).filter(lambda _: False).prefetch()).start()
    support.wait_until(lambda: source.made)
    stream.close()
    assert not support.our_threads()


def test_workers_run_at_once_and_keep_the_order():
    barrier, last_done = threading.Barrier(3, timeout=support.LIMIT), threading.Event()

    def backwards(x):
        barrier.wait()
        last_done.set() if x == 2 else last_done.wait(support.LIMIT)
        return x

    assert list(Pipeline(range(3)).map(backwards, workers=3)) == [0, 1, 2]
