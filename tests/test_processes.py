"""`processes=True`: what the workers give, and what they start from."""

import copy
import dataclasses
import gc
import multiprocessing.managers
import os
import pickle
import random
import sys
import threading

import jax
import numpy as np
import pytest

import prefetch
from prefetch import Collate, Concat, DataLoader, Pad, Pipeline
from prefetch._memory.buffers import buffer_of
from prefetch._processes.dispatcher import Dispatcher
from prefetch._processes.schedule import Scheduler
from tests import light, support
from tests.light import Computed
from tests.recording_client import RecordingClient
from tests.support import read, via_json

linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def loader(dataset, batch_size=1, workers=2, **options):
    return DataLoader(dataset, batch_size, num_workers=workers, processes=True, **options)


def flat(batches):
    return [x for batch in read(batches) for x in batch]


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


def mixed():
    def record(i):
        light.time.sleep(0.002)  # Slow enough to be shared.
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


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_processes_give_the_batches_that_the_caller_would_make(options):
    ours = DataLoader(mixed(), num_workers=2, processes=True, **options)
    theirs = DataLoader(mixed(), **options)
    for _ in range(3):  # Each learns more of how to lay a batch out.
        assert_same(list(ours), list(theirs))


def test_array_datasets_iterables_and_getitems_work_too():
    class Columns(Computed):
        def __getitems__(self, indices):
            return {"i": np.array(indices)}

    arrays = prefetch.ArrayDataset({"x": np.arange(10**5).reshape(10, -1), "s": list("abcdefghij")})
    assert_same(list(loader(arrays, 4, 1, shuffle=True)), list(DataLoader(arrays, 4, True)))
    assert read(loader(Columns(3, None), 2, 1)) == [{"i": [0, 1]}, {"i": [2]}]
    assert flat(loader((i for i in range(7)), 3, transform=lambda i, _: -i)) == [*range(0, -7, -1)]


def test_batches_lie_in_shared_memory_and_those_that_are_kept_never_change():
    batches = loader(Computed(400, light.image), 4)
    kept = list(batches)
    views = [batch["x"][1:, 5] for batch in batches]
    for batch in batches:
        batch["x"] += 1000
        assert buffer_of(batch["i"]) is None
    assert buffer_of(batch["x"]) is None  # The caller holds every buffer that it may.
    for i, (batch, view) in enumerate(zip(kept, views, strict=True)):
        assert np.array_equal(batch["x"][:, 7, 7], batch["i"])
        assert view[:, 0].tolist() == [4 * i + 1, 4 * i + 2, 4 * i + 3]
    del kept, views, view
    buffers = {buffer_of(batch["x"]) for batch in batches}
    assert None not in buffers and len(buffers) < 25
    placed = list(batches.prefetch_to_device(sharding=jax.devices()[0]))
    assert all(np.array_equal(batch["x"][:, 7, 7], batch["i"]) for batch in placed)


def test_a_collator_runs_where_its_examples_were_read():
    read_here = {}

    def record(i):
        light.time.sleep(0.003)  # Slow enough to be shared, were the collator the library's.
        return read_here.setdefault(i, object())

    def collate(examples):
        return sum(x in read_here.values() for x in examples)

    assert list(loader(Computed(80, record), 40, collate_fn=collate)) == [40, 40]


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


def test_the_workers_share_the_first_batch(tmp_path):
    (pids,) = read(loader(Computed(3, lambda i: light.meet(tmp_path, 3)), 3, workers=3))
    assert len(set(pids)) == 3


def test_an_example_need_not_be_picklable_if_its_batch_is():
    class Lazy:
        def __init__(self, i):
            self.numbers = (j for j in [i])

        def __array__(self, *_, **__):
            return np.array(self.numbers.gi_frame is not None)

    assert flat(loader(Computed(4, Lazy), 2)) == [True] * 4


def test_global_generators_are_seeded_for_each_record():
    def draws(workers, batch_size, **options):
        dataset = Computed(12, lambda i: (i, random.random(), np.random.rand()))
        return loader(dataset, batch_size, workers, **options)

    def by_index(batches):
        return {i: rest for batch in read(batches) for i, *rest in zip(*batch)}

    one = draws(0, 1)
    first, second = by_index(one), by_index(one)
    three = draws(3, 5, shuffle=True)
    assert by_index(three) == first
    stream = iter(three)
    next(stream)
    state = via_json(stream.state())
    rest = by_index(stream)
    assert rest.items() <= second.items() and by_index(three.iterate(state)) == rest
    other = by_index(draws(1, 1, seed=1))
    assert len({x for epoch in (first, second, other) for xs in epoch.values() for x in xs}) == 72


def test_a_record_that_a_sampler_repeats_gets_new_draws():
    dataset = Computed(3, lambda i: random.random())
    assert len(set(flat(loader(dataset, 2, 1, sampler=[1, 1, np.int64(1), "a", "a"])))) == 5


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
            return self.rows[i, 0] + self.offset, os.getpid()

    dataset = Halved()
    batches = loader(dataset, 2, 1, persistent_workers=persistent)
    ((first, pids),) = read(batches)
    Halved.offset = 100
    dataset.rows[1] = 16
    assert first == [4, 4] and dataset.rows[0, 0] == 8
    assert read(batches) == [([2, 2] if persistent else [104, 108], pids)]


@pytest.mark.parametrize("cycle", [False, True])
def test_an_earlier_epochs_copy_is_freed_and_only_a_cycle_costs_a_collection(cycle):
    class Reader:
        def __init__(self):
            self.load = self.look if cycle else None

        def look(self):
            gc.set_threshold(0)  # No collection comes by itself.
            light.READERS.add(self)
            return len(light.READERS), gc.get_stats()[-1]["collections"]

    reader = Reader()
    batches = loader(Computed(1, lambda _: reader.look()), None, 1)
    alive, collections = zip(*read(batches.repeat(3)))
    assert alive == (1, 1, 1)
    assert collections[-1] - collections[0] == (2 if cycle else 0)


@linux
def test_workers_share_one_copy_of_an_array_and_map_files_by_name(tmp_path):
    def private_megabytes(i):
        assert rows.sum() == 2**23 and mapped[1:].sum() == 2**23 - 1
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) for line in file if "RssAnon" in line) / 1024

    rows = np.ones(2**23)
    np.save(tmp_path / "x.npy", rows)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert max(flat(loader(Computed(4, private_megabytes)))) < 60


def test_workers_are_light_and_keep_off_the_accelerator(monkeypatch):
    def look(_):
        heavy = [name for name in ("jax", "torch", "absl") if name in sys.modules]
        return heavy, [os.environ.get(name) for name in names], hash("word")

    names = ["JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SET_LATER"]
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    batches = loader(Computed(40, look), 4, collate_fn=list)
    for value in ("a", "b", None):
        monkeypatch.setenv("SET_LATER", value) if value else monkeypatch.delenv("SET_LATER")
        first, *rest = [record for batch in batches for record in batch]
        assert first[:2] == ([], ["cpu", "", "1", value]) and rest == [first] * 39


def test_workers_read_and_write_through_a_managers_proxies():
    with multiprocessing.get_context("spawn").Manager() as manager:
        items = manager.list([5, 6, 7])
        cache = manager.dict()
        assert flat(loader(Computed(3, lambda i: cache.setdefault(i, items[i])))) == [5, 6, 7]
        assert dict(cache) == {0: 5, 1: 6, 2: 7}


def test_the_proxy_of_a_manager_with_a_key_of_its_own_is_named():
    context = multiprocessing.get_context("spawn")
    with (
        multiprocessing.managers.SyncManager(authkey=b"its own", ctx=context) as manager,
        pytest.raises(multiprocessing.AuthenticationError, match="Connect to the Manager"),
    ):
        list(loader(manager.list([5]), workers=1))


def test_a_worker_may_use_jax_and_the_package_under_the_callers_settings():
    def compute(x):
        import prefetch

        return str(jax.numpy.asarray(0.5).dtype), prefetch.Collate()([x, x]).tolist()

    pipeline = Pipeline([jax.numpy.arange(2)]).map(compute, processes=True)
    with jax.enable_x64(True):
        assert list(pipeline) == [("float64", [[0, 1], [0, 1]])]
    assert next(iter(pipeline))[0] == "float32"


def test_init_and_messages_reach_every_worker_in_every_epoch(tmp_path):
    state = {"messages": []}

    def init(worker, name, *, scale):
        state.update(worker=worker, name=name, scale=scale)

    def record(i):
        light.meet(tmp_path, 2)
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
    assert sorted(zip(*next(stream))) == [(0, "a", 1, 1), (1, "b", 2, 1)]
    batches.send_to_worker(10)
    assert {total for batch in list(stream)[4:] for total in batch[3]} == {11}
    assert {total for batch in batches for total in batch[3]} == {11}
    assert state == {"messages": []}
    with pytest.raises(TypeError, match="data.*lock"):
        batches.send_to_worker(threading.Lock())


def test_a_batch_that_is_planned_after_a_message_never_overtakes_it(gate, monkeypatch):
    settle, assign, submit = Scheduler.settle, Scheduler.assign, Dispatcher.submit
    settled, submitted, messages = [], [], []

    def assign_late(*args):
        if len(settled) == 2:  # All that was read ahead.
            gate.block()
        assign(*args)

    monkeypatch.setattr(Scheduler, "assign", assign_late)
    monkeypatch.setattr(Scheduler, "settle", lambda *args: settled.append(settle(*args)))
    monkeypatch.setattr(Dispatcher, "submit", lambda *args: submitted.append(submit(*args)))
    dataset = Computed(3, lambda _: len(messages))
    batches = loader(dataset, workers=1, worker_recv_fn=lambda data: messages.append(data))
    stream = iter(batches).start()
    gate.wait_until_reached()
    batches.send_to_worker("news")
    next(stream)
    support.wait_until(lambda: len(submitted) == 3)
    gate.open()
    assert flat(stream) == [0, 1]


def test_a_class_from_a_script_comes_back_as_itself_and_unchanged():
    @dataclasses.dataclass
    class Point:
        x: int
        moves = 0

        def moved(self):
            type(self).moves += 1
            return type(self)(self.x + 1)

    method = Point.moved
    points = list(Pipeline(map(Point, range(300))).map(lambda p: p.moved(), processes=True))
    assert points == [Point(i + 1) for i in range(300)]
    assert Point.moves == 0 and Point.moved is method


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


def test_a_maps_global_draws_are_new_each_epoch_and_exact_on_resume():
    def build(workers):
        source = Pipeline([0] * 6).shuffle(3)
        return source.map(lambda _: random.random(), workers=workers, processes=True).repeat(2)

    stream = iter(build(1))
    head = read(stream, 4)
    state = via_json(stream.state())
    rest = read(stream)
    assert len({*head, *rest}) == 12 and read(build(2).iterate(state)) == rest


def test_passes_at_the_same_time_and_copies_have_processes_of_their_own():
    batches = loader(Computed(30, light.pid), workers=1)
    pids = {tuple(pair) for pair in zip(*map(flat, zip(*zip(batches, batches))))}
    ((one, other),) = pids
    assert one != other and set(flat(batches)) <= {one, other}
    assert read(copy.deepcopy(batches), 0) == []


def test_a_script_needs_no_main_guard_and_its_tracebacks_have_lines(tmp_path):
    (tmp_path / "neighbour.py").write_text("def triple(x):\n    return 3 * x\n")
    (tmp_path / "train.py").write_text(
        "import prefetch, neighbour\n"
        "print('top level', flush=True)\n"
        "class Mine(Exception): pass\n"
        "class Data:\n"
        "    def __len__(self): return 3\n"
        "    def __getitem__(self, i):\n"
        "        if i == 2: raise Mine('no')\n"
        "        print('reading')\n"
        "        return neighbour.triple(i)\n"
        "try:\n"
        "    for x in prefetch.DataLoader(Data(), num_workers=2, processes=True): got = x\n"
        "except Mine as error:\n"
        "    print(got, *error.__notes__)\n"
    )
    result = support.python("-W", "error::ResourceWarning", tmp_path / "train.py")
    assert result.stdout.count("top level") == 1 and result.stdout.count("reading") == 2
    assert "[3]" in result.stdout and "if i == 2: raise Mine('no')" in result.stdout
    assert result.stderr == ""


def test_plain_pickle_finds_a_scripts_class_in_a_worker():
    kind = type("Mine", (), {"__module__": "__main__"})
    dataset = Computed(1, lambda _: type(pickle.loads(pickle.dumps(kind()))) is kind)
    assert flat(loader(dataset, workers=1)) == [True]


@linux
@pytest.mark.parametrize("collate_fn", [None, np.stack])
def test_the_device_stage_pins_the_workers_memory_and_sends_from_there(monkeypatch, collate_fn):
    def shared_ranges():
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0] for line in maps if "memfd:prefetch" in line]
        return [range(*(int(end, 16) for end in span.split("-"))) for span in spans]

    client = RecordingClient(monkeypatch)
    batches = loader(Computed(240, lambda i: light.image(i, 300)["x"]), 4, collate_fn=collate_fn)
    stream = iter(batches.prefetch_to_device(sharding=jax.devices()[0]))
    transfers = [next(stream) for _ in range(45)]
    ranges = shared_ranges()
    stream.close()
    for each in transfers[4:]:  # The first tell it how large a batch is.
        assert each.is_pinned and any(each.address in span for span in ranges)
    assert [x for each in transfers for x in each.finish()[:, 9, 9]] == [*range(180)]
    assert client.pins < 25 and client.violations == []
