"""`processes=True`: errors, crashes, and leaving nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
from unittest import mock

import pytest

from prefetch import DataLoader, Pipeline
from prefetch._memory.shared_files import Status
from prefetch._processes import launch
from prefetch._processes.process_pool import ProcessPool
from tests import light, support
from tests.light import Computed
from tests.support import read
from tests.test_processes import flat, linux, loader


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def pids_in(folder, count):
    support.wait_until(lambda: len(os.listdir(folder)) >= count)
    return [int(name) for name in os.listdir(folder)]


def failing_at(bad, fail, n=12):
    return Computed(n, lambda i: fail() if i in bad else i)


@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit])
def test_an_error_arrives_in_order_with_its_type_and_the_workers_traceback(kind):
    def decode():
        raise kind("bad record")

    stream = iter(loader(failing_at({7}, decode), 3))
    assert read(stream, 2) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(kind, match=r"(?s)bad record.*worker process.*in decode") as caught:
        next(stream)
    assert kind is SystemExit or "index 7" in caught.value.__notes__[0]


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


def test_what_cannot_be_sent_is_named_in_every_direction():
    dataset = Computed(2, abs)
    dataset.files = {"train": threading.Lock()}
    batches = loader(dataset, workers=1)
    with pytest.raises(TypeError, match=r"^dataset.files\['train'\], a lock.*worker_init_fn"):
        list(batches)
    del dataset.files
    assert flat(batches) == [0, 1]
    items = Pipeline([1, {"k": threading.Lock()}, 2, 3])
    pipeline = items.map(lambda x: [(_ for _ in ())] if x == 2 else x, processes=True, max_errors=1)
    stream = iter(pipeline)
    assert next(stream) == 1
    with pytest.raises(TypeError, match=r"result\[0\], a generator"):
        next(stream)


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


def test_crashes_in_several_shares_of_one_batch_count_once_each(tmp_path):
    def crash():
        light.meet(tmp_path, 3)
        light.get_killed()

    assert read(loader(failing_at({0, 2, 4}, crash, 6), 6, 3, max_errors=3)) == [[1, 3, 5]]


def test_flat_map_gives_the_items_before_an_error_and_may_skip_the_rest():
    def twice(x):
        yield x
        if x == 1:
            raise KeyError(x)
        yield light.get_killed() if x == 2 else x

    assert list(Pipeline(range(4)).flat_map(twice, max_errors=2, processes=True)) == [0, 0, 1, 3, 3]
    with pytest.raises(TypeError, match="cannot read a Pipeline"):
        list(Pipeline([[1]]).flat_map(Pipeline, workers="auto"))


def test_an_object_that_holds_its_own_stream_is_told_so():
    class Trainer:
        def collate(self, examples):
            return examples

    trainer = Trainer()
    trainer.batches = iter(loader([1], workers=1, collate_fn=trainer.collate))
    with pytest.raises(TypeError, match=r"^collate_fn.__self__.batches, a Stream"):
        next(trainer.batches)


def test_a_crash_among_cheap_items_loses_no_other():
    def fn(i):
        return light.get_killed() if i in (500, 900) else i

    got = []
    with pytest.raises(RuntimeError, match="SIGKILL on the item 900"):
        got.extend(Pipeline(range(1000)).map(fn, workers=2, processes=True, max_errors=1))
    assert got == [*range(500), *range(501, 900)]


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


def test_a_worker_that_is_killed_as_it_takes_up_a_request_is_replaced(tmp_path):
    def arm(_):
        def run(server, request, output):
            if not os.listdir(tmp_path):
                (tmp_path / "killed").touch()
                server._status[Status.TASK] = 5  # As a longer request leaves it.
                light.get_killed()
            return usual(server, request, output)

        server_class = sys.modules["prefetch._processes.server"]._Server
        usual = server_class._run
        server_class._run = run

    assert flat(loader(range(3), workers=1, worker_init_fn=arm, max_errors=1)) == [0, 1, 2]
    assert os.listdir(tmp_path) == ["killed"]


def test_processes_outlive_a_dropped_pass_and_end_with_the_pipeline():
    batches = loader(Computed(10**6, light.pid), 2)
    with support.no_gc():
        pids = {pid for _ in range(5) for pid in flat(batches.take(20))}
        pids.update(next(iter(batches)), next(iter(batches)))
        support.assert_threads_end()
        assert len(pids) == 2 and all(map(is_running, pids))
        del batches
        assert not any(map(is_running, pids))


def test_a_pass_waits_for_processes_that_are_in_the_middle_of_being_given_back():
    pool = ProcessPool()
    group = pool.lease(lambda: True)
    lock, group.in_use = group.in_use, mock.Mock()
    pool.give_back(group)  # All but the release, which comes only once somebody waits for it.
    group.in_use.acquire = lambda timeout: timeout > 0
    try:
        assert pool.lease(lambda: False) is group
    finally:
        group.in_use = lock
        lock.release()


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


@pytest.mark.parametrize("late", [False, True], ids=["at once", "worker answers late"])
def test_a_timeout_shows_the_stuck_worker_and_close_kills_it(late, tmp_path, monkeypatch):
    unsent, text = [], Status.text

    def send_after_a_look(status):
        seen = text(status)
        while unsent:
            os.kill(pid, unsent.pop())
        return seen

    monkeypatch.setattr(launch, "_LONGEST_STACK_SECONDS", support.LIMIT)
    if late:
        monkeypatch.setattr(subprocess.Popen, "send_signal", lambda _, sent: unsent.append(sent))
        monkeypatch.setattr(Status, "text", send_after_a_look)
    batches = loader(Computed(1, lambda i: light.hang(tmp_path, True)), workers=1, timeout=0.05)
    stream = iter(batches).start()
    (pid,) = pids_in(tmp_path, 1)
    with pytest.raises(TimeoutError, match=rf"(?s)process {pid} is at.*in hang"):
        next(stream)
    stream.close()
    assert not is_running(pid)


PROGRAM = """
    import os, subprocess, sys, time, prefetch
    from tests import light

    def record(i):
        helper = subprocess.Popen(["sleep", "600"])
        open(os.path.join(sys.argv[1], str(helper.pid)), "w").close()
        light.hang(sys.argv[1], hold_gil=sys.platform == "linux")

    stream = iter(prefetch.DataLoader(light.Computed(9, record), 2, num_workers=2, processes=True))
    next(stream)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_no_process_outlives_its_parent(tmp_path, number):
    with support.started("-c", textwrap.dedent(PROGRAM), tmp_path, process_group=0) as parent:
        pids = pids_in(tmp_path, 4)
        os.killpg(parent.pid, number)  # As a terminal does.
        _, errors = parent.communicate(timeout=support.LIMIT)
    assert errors.count("Traceback") == (number == signal.SIGINT)
    support.wait_until(lambda: not any(map(is_running, pids)))


def test_a_forked_child_neither_kills_nor_uses_its_parents_workers():
    support.script("""
        import os, sys, warnings, prefetch
        from tests import light
        warnings.simplefilter("ignore")
        loader = prefetch.DataLoader(light.Computed(1, light.pid), processes=True)
        (before,) = loader
        if os.fork() == 0:
            (own,) = loader
            del loader
            os._exit(int(own[0] == before[0]))
        assert os.wait()[1] == 0
        assert list(loader) == [before]
    """)


BAD_CALLS = {
    "processes must be True or False": lambda: DataLoader([1], processes=4),
    'integer or "auto"': lambda: Pipeline([1]).map(abs, workers="all"),
    "worker_init_args.*auto": lambda: DataLoader(
        [1], num_workers="auto", worker_init_fn=print, worker_init_args=[()]
    ),
}


@pytest.mark.parametrize(("message", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_a_bad_argument_fails_at_the_call(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_without_cloudpickle_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ModuleNotFoundError, match="pip install cloudpickle"):
        DataLoader([1], processes=True)
