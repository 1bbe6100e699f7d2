import concurrent.futures
import os
import random
import threading

import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from tests import light, warm
from tests.light import Computed
from tests.processes.support import flat, loader, module_from
from tests.support import read, via_json

pytestmark = pytest.mark.subprocess


class Watched(concurrent.futures.Executor):
    """The shared pool. It notes each request, and how many have been in flight at once."""

    def __init__(self):
        self.requests, self.futures, self.most = [], [], 0

    def submit(self, fn, request):
        self.requests.append(request)
        self.futures.append(warm.executor().submit(fn, request))
        self.most = max(self.most, sum(not future.done() for future in self.futures))
        return self.futures[-1]


def on_executor(dataset, batch_size=2, executor=None, **options):
    executor = executor or warm.executor()
    return DataLoader(dataset, batch_size, num_workers=3, executor=executor, **options)


def test_batches_random_numbers_and_states_are_those_of_worker_processes():
    dataset = Computed(14, lambda i: (np.full(9000, i), random.random(), np.random.rand()))
    options = {"shuffle": True, "seed": 3, "transform": lambda x, rng: (*x, rng.random())}
    expected = loader(dataset, 4, **options).repeat(2)
    stream = iter(expected)
    head = read(stream, 3)
    state, rest = via_json(stream.state()), read(stream)
    batches = on_executor(dataset, 4, **options).repeat(2)
    assert read(batches.iterate(state)) == rest
    assert read(on_executor(dataset, 4, **options).repeat(2)) == head + rest
    assert next(iter(batches))[0].flags.writeable


def test_a_map_gives_the_same_and_may_return_a_buffer_that_it_reuses():
    buffer = np.zeros(10_000)

    def fill(x, rng):
        buffer[:] = x + rng.random() + np.random.rand()
        return buffer

    expected = read(Pipeline(range(9)).random_map(fill, processes=True))
    assert (
        read(Pipeline(range(9)).random_map(fill, workers=4, executor=warm.executor())) == expected
    )


def test_the_dataset_goes_with_few_tasks_and_anew_each_epoch():
    watched, dataset = Watched(), Computed(60, lambda i: dataset.level)
    batches = on_executor(dataset, executor=watched)
    for dataset.level in (1, 2):
        assert flat(batches) == [dataset.level] * 60
    supplied = [each.copy for each in watched.requests if each.supplies]
    assert len(set(supplied)) == 2 and len(supplied) < 20 and watched.most <= 3


def test_a_worker_keeps_only_its_latest_few_copies_and_gets_others_again():
    def copies(i):
        from prefetch._processes.worker import remote

        return i, len(remote._workers[remote.process_name()]._copies)

    streams = [iter(on_executor(Computed(10, copies), 1)) for _ in range(10)]
    rows = [[next(stream) for stream in streams] for _ in range(10)]
    assert [{int(i[0]) for i, _ in row} for row in rows] == [{i} for i in range(10)]
    assert max(int(count[0]) for row in rows for _, count in row) <= 8
    for stream in streams:
        stream.close()
    assert max(int(count[0]) for _, count in on_executor(Computed(4, copies), 1)) == 1


def test_errors_keep_their_class_and_max_errors_skips_them():
    class Bad(Exception):
        pass

    def record(i):
        if i == 3:
            raise Bad("torn")
        return i

    assert flat(on_executor(Computed(6, record), max_errors=1)) == [0, 1, 2, 4, 5]
    with pytest.raises(Bad, match="torn") as caught:
        list(on_executor(Computed(6, record)))
    assert "index 3" in str(caught.value.__notes__) and "in record" in str(caught.value.__notes__)
    with pytest.raises(TypeError, match=r"dataset.fn, a lock"):
        list(on_executor(Computed(6, threading.Lock())))
    with pytest.raises(Bad):
        list(on_executor(range(4), worker_init_fn=lambda _: record(3)))


def test_each_copy_is_started_and_gets_every_message_once():
    class Sums(Computed):
        def start(self, worker):
            self.total = 100

        def add(self, amount):
            self.total += amount

        def __getitem__(self, i):
            return self.total

    sums = Sums(40, None)
    batches = on_executor(sums, worker_init_fn=sums.start, worker_recv_fn=sums.add)
    batches.send_to_worker(1)
    stream = iter(batches)
    assert next(stream).tolist() == [101, 101]
    batches.send_to_worker(2)
    assert flat(stream)[-10:] == [103] * 10


def test_the_programs_globals_and_rngs_arrive(tmp_path, monkeypatch):
    source = """
        import numpy as np
        scale, rng = 1, np.random.default_rng(0)
        def read(i): return scale + rng.random()
    """
    user = module_from(source, tmp_path, monkeypatch)
    user.scale = 10
    with warm.new_executor(1) as executor:
        values = flat(on_executor(Computed(8, user.read), executor=executor).repeat(2))
    assert min(values) > 10 and len(set(values)) >= 15


def test_a_pool_that_breaks_fails_the_stream_and_names_the_item():
    with warm.new_executor(1) as executor:
        items = Pipeline([7]).map(lambda _: light.get_killed(), executor=executor, max_errors=5)
        with pytest.raises(concurrent.futures.BrokenExecutor) as caught:
            list(items)
    assert "failed on the item 7" in str(caught.value.__notes__)


def test_an_executor_that_runs_in_this_process_is_refused_before_it_seeds_anything():
    class Inline(concurrent.futures.Executor):
        def submit(self, fn, *args):
            future = concurrent.futures.Future()
            future.set_result(fn(*args))
            return future

    before = random.getstate()
    with pytest.raises(ValueError, match="in this process"):
        list(Pipeline([0]).map(lambda _: os.getpid(), executor=Inline()))
    assert random.getstate() == before
    with pytest.raises(ValueError, match="in this process"):
        DataLoader([0], executor=concurrent.futures.ThreadPoolExecutor())
    with pytest.raises(TypeError, match="get_executor"):
        DataLoader([0], executor=object())
    with pytest.raises(ValueError, match="processes=False"):
        DataLoader([0], executor=Inline(), processes=False)
