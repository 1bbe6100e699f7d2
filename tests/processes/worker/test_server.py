import os

import pytest

from prefetch import Pipeline
from tests import light
from tests.processes.support import failing_at, loader
from tests.support import read


@pytest.mark.subprocess
@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit])
def test_an_error_arrives_in_order_with_its_type_and_the_workers_traceback(kind):
    def decode():
        raise kind("bad record")

    stream = iter(loader(failing_at({7}, decode), 3))
    assert read(stream, 2) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(kind, match=r"(?s)bad record.*worker process.*in decode") as caught:
        next(stream)
    assert kind is SystemExit or "index 7" in caught.value.__notes__[0]


@pytest.mark.subprocess
def test_errors_in_starting_in_collating_and_in_receiving_arrive_too():
    with pytest.raises(ZeroDivisionError):
        next(iter(loader([1], worker_init_fn=lambda worker: 1 / (worker - 1))))
    with pytest.raises(RuntimeError, match="exited with code 3 as it started"):
        next(iter(loader([1], workers=1, worker_init_fn=lambda _: os._exit(3), max_errors=9)))
    with pytest.raises(RuntimeError, match=r"SIGKILL.*collat.*\[0, 1\]"):
        list(loader([1, 2], 2, 1, collate_fn=lambda _: light.get_killed(), max_errors=9))
    batches = loader([1], workers=1, worker_recv_fn=lambda data: 1 / data)
    batches.send_to_worker(0)
    with pytest.raises(ZeroDivisionError):
        list(batches)


@pytest.mark.subprocess
def test_flat_map_gives_the_items_before_an_error_and_may_skip_the_rest():
    def twice(x):
        yield x
        if x == 1:
            raise KeyError(x)
        yield light.get_killed() if x == 2 else x

    assert list(Pipeline(range(4)).flat_map(twice, max_errors=2, processes=True)) == [0, 0, 1, 3, 3]
    with pytest.raises(TypeError, match="cannot read a Pipeline"):
        list(Pipeline([[1]]).flat_map(Pipeline, workers="auto"))
