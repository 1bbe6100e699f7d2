import threading

import jax
import numpy as np
import pytest

import prefetch
from prefetch import Collate, Concat, DataLoader, Pad, Pipeline
from prefetch._processes.parent.dispatcher import Dispatcher
from prefetch._processes.parent.schedule import Scheduler
from tests import light, support
from tests.light import Computed
from tests.processes.support import flat, linux, loader
from tests.support import read


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


def mixed():
    def record(i):
        return {
            **light.image(i),
            "turned": np.arange(6000.0).reshape(20, 300).T + i,
            "tokens": np.arange(1 + 700 * (i % 5)),
            "points": np.full((1000 + i, 3), i, np.float32),
            "name": f"n{i}",
        }

    return Computed(23, record)


GUIDE = Collate({"tokens": Pad(), "points": Concat()})
OPTIONS = {
    "ragged": {"batch_size": 8, "collate_fn": GUIDE, "shuffle": True},
    "padded": {"batch_size": 8, "collate_fn": GUIDE, "pad_last": True},
    "custom": {"batch_size": 8, "collate_fn": lambda xs: (np.stack([x["x"] for x in xs]), xs[0])},
    "unbatched": {"batch_size": None, "transform": lambda x, rng: x["x"] + rng.random()},
    "sampler": {"batch_sampler": [[3, 3, 9], [1], range(20)], "collate_fn": GUIDE},
}


@pytest.mark.subprocess
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_processes_give_the_batches_that_the_caller_would_make(options):
    ours = DataLoader(mixed(), num_workers=2, processes=True, **options)
    theirs = DataLoader(mixed(), **options)
    for _ in range(3):  # Each learns more of how to lay a batch out.
        assert_same(list(ours), list(theirs))


@pytest.mark.subprocess
def test_array_datasets_iterables_and_getitems_work_too():
    class Columns(Computed):
        def __getitems__(self, indices):
            return {"i": np.array(indices)}

    arrays = prefetch.ArrayDataset({"x": np.arange(10**5).reshape(10, -1), "s": list("abcdefghij")})
    assert_same(list(loader(arrays, 4, 1, shuffle=True)), list(DataLoader(arrays, 4, True)))
    assert read(loader(Columns(3, None), 2, 1)) == [{"i": [0, 1]}, {"i": [2]}]
    assert flat(loader((i for i in range(7)), 3, transform=lambda i, _: -i)) == [*range(0, -7, -1)]


@pytest.mark.subprocess
def test_a_collator_runs_where_its_examples_were_read():
    read_here = {}

    def record(i):
        return read_here.setdefault(i, object())

    def collate(examples):
        return sum(x in read_here.values() for x in examples)

    assert list(loader(Computed(80, record), 40, collate_fn=collate)) == [40, 40]


@pytest.mark.subprocess
def test_whole_batches_go_to_the_workers_in_turn_however_long_each_takes(tmp_path):
    state = {}

    def record(i):
        if i in (0, 4):  # The first two workers are held up until the third has made a batch.
            wait_for(tmp_path / "done")
        if i == 11:
            (tmp_path / "done").touch()
        return state["worker"]

    def wait_for(path):
        while not path.exists():
            light.time.sleep(0.001)

    batches = loader(Computed(24, record), 4, 3, worker_init_fn=lambda i: state.update(worker=i))
    assert read(batches) == [[worker] * 4 for worker in (0, 1, 2, 0, 1, 2)]


@pytest.mark.subprocess
def test_an_example_need_not_be_picklable_if_its_batch_is():
    class Lazy:
        def __init__(self, i):
            self.numbers = (j for j in [i])

        def __array__(self, *_, **__):
            return np.array(self.numbers.gi_frame is not None)

    assert flat(loader(Computed(4, Lazy), 2)) == [True] * 4


@pytest.mark.subprocess
def test_init_and_messages_reach_every_worker_in_every_epoch():
    state = {"messages": []}

    def init(worker, name, *, scale):
        state.update(worker=worker, name=name, scale=scale)

    def record(i):
        return state["worker"], state["name"], state["scale"], sum(state["messages"])

    batches = loader(
        Computed(40, record),
        2,
        worker_init_fn=init,
        worker_init_args=[("a",), ("b",)],
        worker_init_kwargs=[{"scale": 1}, {"scale": 2}],
        worker_recv_fn=lambda data: state["messages"].append(data),
    )
    batches.send_to_worker(1)
    stream = iter(batches)
    firsts = [next(zip(*next(stream))) for _ in range(2)]
    assert firsts == [(0, "a", 1, 1), (1, "b", 2, 1)]
    batches.send_to_worker(10)
    assert {total for batch in list(stream)[4:] for total in batch[3]} == {11}
    assert {total for batch in batches for total in batch[3]} == {11}
    assert state == {"messages": []}
    with pytest.raises(TypeError, match="data.*lock"):
        batches.send_to_worker(threading.Lock())


@pytest.mark.subprocess
def test_a_batch_that_is_planned_after_a_message_never_overtakes_it(gate, monkeypatch):
    settle, has_work, submit = Scheduler.settle, Scheduler.has_work, Dispatcher.submit
    settled, submitted, messages = [], [], []

    def note_submitted(*args):
        submitted.append(submit(*args))
        return submitted[-1]

    def look_late(*args):
        if len(settled) == 2:  # All that was read ahead.
            gate.block()
        return has_work(*args)

    monkeypatch.setattr(Scheduler, "has_work", look_late)
    monkeypatch.setattr(Scheduler, "settle", lambda *args: settled.append(settle(*args)))
    monkeypatch.setattr(Dispatcher, "submit", note_submitted)
    dataset = Computed(3, lambda _: len(messages))
    batches = loader(dataset, workers=1, worker_recv_fn=lambda data: messages.append(data))
    stream = iter(batches).start()
    gate.wait_until_reached()
    batches.send_to_worker("news")
    next(stream)
    support.wait_until(lambda: len(submitted) == 3)
    gate.open()
    assert flat(stream) == [0, 1]


@pytest.mark.subprocess
def test_maps():
    def refill(i, buffer=np.zeros(20_000)):  # noqa: B008
        buffer[:] = i
        return buffer

    source = Pipeline(range(300))
    assert [x[0] for x in list(source.map(refill, workers=2, processes=True))] == [*range(300)]
    large = source.take(9).map(light.image).map(lambda x: x["x"] + 1, workers=2, processes=True)
    assert [x.mean() for x in list(large)] == [*range(1, 10)]
    options = {"workers": 2, "processes": True}
    assert list(source.flat_map(range, **options).take(6)) == [0, 0, 1, 0, 1, 2]

    def noisy(x, rng):
        return x + rng.random()

    drawn = source.random_map(noisy, **options).iterate(epoch=2)
    assert list(drawn) == list(source.random_map(noisy).iterate(epoch=2))


@pytest.mark.subprocess
@linux
def test_a_batch_costs_the_dispatcher_a_few_looks_however_many_workers_there_are(monkeypatch):
    looks, assign = [], Scheduler.assign
    monkeypatch.setattr(Scheduler, "assign", lambda *args: looks.append(0) or assign(*args))
    with iter(loader(range(10**4), workers=32)) as stream:
        for _ in range(400):
            next(stream)
            support.wait_until_resting()
    assert 0 < len(looks) < 5 * 400
