import os
import signal
import sys

import pytest

from prefetch import Pipeline
from prefetch._processes.wire.protocol import Status
from tests import light
from tests.light import Computed
from tests.processes.support import failing_at, flat, loader
from tests.support import read


@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("crash", "message"),
    [
        (light.segfault, r"(?s)SIGSEGV.*index 7.*in segfault"),
        (light.get_killed, "SIGKILL.*index 7"),
    ],
)
def test_a_crash_names_the_signal_and_the_record_and_the_next_epoch_starts_afresh(crash, message):
    bad = {7}
    batches = loader(failing_at(bad, crash), 3)
    stream = iter(batches)
    assert read(stream, 2) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(RuntimeError, match=message):
        next(stream)
    bad.clear()
    assert flat(batches) == [*range(12)]


@pytest.mark.subprocess
@pytest.mark.parametrize("together", [False, True])
def test_under_max_errors_a_crashed_worker_is_replaced_and_only_its_record_skipped(together):
    state = {}

    class Records(Computed):
        __getitems__ = (lambda self, indices: [self[i] for i in indices]) if together else None

    batches = loader(
        Records(12, lambda i: light.get_killed() if i in (1, 7) else i * state["a"] * state["b"]),
        4,
        max_errors=2,
        worker_init_fn=lambda _: state.update(a=2),
        worker_recv_fn=lambda b: state.update(b=b),
    )
    batches.send_to_worker(5)
    stream = iter(batches)
    assert read(stream) == [[0, 20, 30], [40, 50, 60], [80, 90, 100, 110]]
    assert sum(stage.skips for stage in stream.report().stages) == 2


@pytest.mark.subprocess
def test_several_crashes_in_one_batch_count_once_each():
    dataset = failing_at({0, 2, 4}, light.get_killed, 6)
    assert read(loader(dataset, 6, 1, max_errors=3)) == [[1, 3, 5]]


@pytest.mark.subprocess
def test_a_crash_among_cheap_items_loses_no_other():
    def fn(i):
        return light.get_killed() if i in (500, 900) else i

    got = []
    with pytest.raises(RuntimeError, match="SIGKILL on the item 900"):
        got.extend(Pipeline(range(1000)).map(fn, workers=2, processes=True, max_errors=1))
    assert got == [*range(500), *range(501, 900)]


@pytest.mark.subprocess
def test_a_worker_that_is_killed_as_it_collates_is_replaced_once(tmp_path):
    def collate(examples):
        mark = tmp_path / str(examples[0])
        mark.mkdir(exist_ok=True)
        mark.joinpath(str(os.getpid())).touch()
        if examples == [2] or (examples == [1] and len(os.listdir(mark)) == 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return examples

    stream = iter(loader(range(3), workers=1, collate_fn=collate, max_errors=9))
    assert read(stream, 2) == [[0], [1]]
    with pytest.raises(RuntimeError, match=r"SIGKILL on collating the records at indices \[2\]"):
        next(stream)
    assert len(os.listdir(tmp_path / "2")) == 2


@pytest.mark.subprocess
@pytest.mark.parametrize("max_errors", [0, 1])
def test_a_worker_that_is_killed_from_outside(max_errors):
    stream = iter(loader(Computed(50, light.pid), workers=1, max_errors=max_errors))
    (pid,) = next(stream)
    os.kill(pid, signal.SIGKILL)
    if max_errors:
        assert len(read(stream)) >= 48
    else:
        with pytest.raises(RuntimeError, match=f"pid {pid}.*SIGKILL"):
            read(stream)


@pytest.mark.subprocess
def test_a_worker_that_is_killed_as_it_takes_up_a_request_is_replaced(tmp_path):
    def arm(_):
        def run(work, request, buffer, status):
            if not os.listdir(tmp_path):
                (tmp_path / "killed").touch()
                status[Status.TASK] = 5  # As a longer request leaves it.
                light.get_killed()
            return usual(work, request, buffer, status)

        server = sys.modules["prefetch._processes.worker.server"]
        usual = server.run_tasks
        server.run_tasks = run

    assert flat(loader(range(3), workers=1, worker_init_fn=arm, max_errors=1)) == [0, 1, 2]
    assert os.listdir(tmp_path) == ["killed"]
