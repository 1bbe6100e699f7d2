"""A stage that holds an item while the user's code runs again owns that item."""

import itertools

import jax
import numpy as np
import pytest

import prefetch
from prefetch import DataLoader, Hosts, Pipeline
from prefetch._batch import ownership
from prefetch._devices import transfer
from tests import support

N = 12


def one_array():
    x = np.zeros(2)
    for i in range(N):
        x[:] = i
        yield {"x": x}


def one_dict():
    item = {}
    for i in range(N):
        item["x"] = np.full(2, i)
        yield item


def cleared_list():
    x = []
    for i in range(N):
        x += [i, i]
        yield {"x": x}
        x.clear()


def buffers_in_turn():
    ring = np.zeros((3, 2))
    for i in range(N):
        ring[i % 3] = i
        yield {"x": ring[i % 3]}


class Indexed:
    def __init__(self):
        self.x = np.zeros(2)

    def __len__(self):
        return N

    def __getitem__(self, i):
        self.x[:] = i
        return {"x": self.x}


class WithState:
    def __iter__(self):
        return one_array()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def writing(x=None):
    x = np.zeros(2) if x is None else x
    return lambda i, *_: {"x": np.add(np.zeros(2), i, out=x)}


def applied(items, _):
    yield from map(writing(), items)


def listing():
    write, items = writing(), [None]
    return lambda i: items.__setitem__(0, write(i)) or items


def numbers():
    return Pipeline(range(N))


GIVERS = {
    "one array": lambda: Pipeline(one_array),
    "one dict": lambda: Pipeline(one_dict),
    "cleared list": lambda: Pipeline(cleared_list),
    "buffers in turn": lambda: Pipeline(buffers_in_turn),
    "a generator object": lambda: Pipeline(one_array()),
    "an indexed dataset": lambda: Pipeline(Indexed()),
    "own_state": lambda: Pipeline(WithState(), own_state=True),
    "an inner stream": lambda: Pipeline(iter(Pipeline(one_array))),
    "through stages": lambda: Pipeline(one_array).filter(bool).map(dict).take(N).repeat(1),
    "through a view": lambda: Pipeline(one_array).map(lambda item: {"x": item["x"][None].T[:, 0]}),
    "map": lambda: numbers().map(writing()),
    "map on a worker": lambda: numbers().map(writing(), workers=1),
    "random_map": lambda: numbers().random_map(writing()),
    "apply": lambda: numbers().apply(applied),
    "collator": lambda: numbers().batch(1, collate_fn=writing()),
    "flat_map": lambda: Pipeline([0]).flat_map(lambda _: one_array()),
    "flat_map of lists": lambda: numbers().flat_map(listing()),
    "flat_map of a pipeline": lambda: Pipeline([0]).flat_map(lambda _: Pipeline(one_array)),
    "flat_map on a worker": lambda: Pipeline([0]).flat_map(lambda _: one_array(), workers=1),
    "flat_map on a pool": lambda: Pipeline([0]).flat_map(lambda _: one_array(), workers="auto"),
    "interleave": lambda: numbers().interleave(listing(), 3),
    "mix": lambda: Pipeline.mix([Pipeline(one_array)]),
    "concat": lambda: Pipeline.concat([Pipeline(one_array)]),
}


def rows(p):
    return p.map(lambda item: {"x": np.asarray(item["x"])[None]})


HOLDERS = {
    "prefetch": lambda p: p.prefetch(N + 1),
    "shuffle": lambda p: p.shuffle(N),
    "batch": lambda p: p.batch(4).unbatch(),
    "bucket": lambda p: p.bucket(len, [1], 4).unbatch(),
    "loader": lambda p: DataLoader(p, 4).unbatch(),
    "stack": lambda p: rows(p).stack(4).unbatch().unbatch(),
    "unbatch": lambda p: rows(p).unbatch().shuffle(N),
    "pack": lambda p: p.pack(2),
    "chunk": lambda p: p.chunk(4).map(lambda row: {"x": row["x"].reshape(2, 2)}).unbatch(),
    "workers": lambda p: p.map(dict, workers=2),
    "apply": lambda p: p.apply(lambda items, _: (x for x in list(items))),
}


@pytest.mark.parametrize("giver", GIVERS.values(), ids=GIVERS)
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_reused_buffer_gives_the_right_items_through_any_stage_that_holds(giver, holder):
    items = list(holder(giver()))
    assert sorted(item["x"][0] for item in items) == list(range(N))


def test_stages_that_hold_an_item_for_a_moment_own_it_too():
    own = Pipeline(one_array).for_host(Hosts(0, 2))
    assert [item["x"][0] for item in own] == list(range(0, N, 2))
    write = writing()
    pairs = Pipeline.zip([numbers().map(write), numbers().map(lambda i: write(-i))])
    assert [first["x"][0] for first, _ in pairs] == list(range(N))


def test_a_jax_array_that_a_map_makes_of_a_reused_buffer_keeps_its_values():
    def source():
        x = support.aligned(64)
        for i in range(N):
            x[:] = i
            yield x

    assert [x[0] for x in list(Pipeline(source).map(jax.device_put).shuffle(N))].count(N - 1) == 1


def test_a_map_that_keeps_its_input_does_not_change_earlier_results():
    total = []

    def running_sum(x):
        if total:
            total[0] += x
        else:
            total.append(x)
        return total[0]

    sums = Pipeline(lambda: (np.ones(2) for _ in range(3))).map(running_sum).batch(3)
    assert next(iter(sums))[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("chain", [lambda p: p, lambda p: p.skip(1)])
def test_the_rows_of_an_array_that_each_epoch_refills_outlast_their_epoch(chain):
    data = np.zeros((N, 1))

    def epoch(number):
        data[:] = number
        return data

    (batch,) = chain(Pipeline.per_epoch(epoch)).repeat(2).batch(2 * N)
    assert batch.mean() == 0.5


def test_copy_true_copies_all_that_the_default_does():
    def growing():
        seen = set()
        for i in range(N):
            seen.add(i)
            yield seen

    assert list(map(len, list(prefetch.py_prefetch(growing, copy=True)))) == list(range(1, N + 1))


def test_the_host_fields_of_a_placed_batch_are_its_own():
    def source():
        names = []
        for i in range(N):
            names[:] = [str(i)]
            yield {"x": np.zeros(1), "name": names}

    batches = list(prefetch.prefetch_to_device(source, sharding=jax.devices()[0]))
    assert [batch["name"] for batch in batches] == [[str(i)] for i in range(N)]


@pytest.mark.parametrize(
    "chain",
    [
        lambda p: p.prefetch(),
        lambda p: p.shuffle(1).prefetch(),
        lambda p: p.map(lambda item: item).prefetch(),
        lambda p: p.map(lambda item: {**item, "y": 1}).shuffle(1),
        lambda p: p.map(dict, workers=2),
        lambda p: p.random_map(lambda item, _: dict(item)).prefetch(),
        lambda p: Pipeline(iter(p.prefetch())).prefetch(),
    ],
)
def test_a_fresh_array_is_never_copied(chain):
    addresses = []

    def fresh():
        x = np.ones(2**14)
        addresses.append(x.ctypes.data)
        return {"x": x}

    items = list(chain(Pipeline(lambda: (fresh() for _ in range(N)))))
    assert [item["x"].ctypes.data for item in items] == addresses


def test_nothing_is_copied_from_a_sequence_or_without_a_holder_or_under_a_promise():
    arrays = [np.ones(2) for _ in range(N)]

    def shared():
        yield from arrays

    for stream in (
        prefetch.py_prefetch(arrays),
        prefetch.py_prefetch(lambda: arrays),
        prefetch.py_prefetch(iter(arrays)),
        Pipeline(shared).map(lambda x: x).filter(len).take(N),
        prefetch.py_prefetch(shared, copy=False),
        prefetch.py_prefetch(Pipeline(shared).take(N), copy=False),
        Pipeline(range(N), copy=False).map(arrays.__getitem__, workers=1).shuffle(1),
    ):
        assert list(map(id, stream)) == list(map(id, arrays))
    assert not set(map(id, list(prefetch.py_prefetch(arrays, copy=True)))) & set(map(id, arrays))


def on_a_worker(source):
    generator = source()
    return Pipeline(range(N)).map(lambda _: next(generator), workers=1).prefetch_to_device()


def kept(source):
    generator = source()
    yield from prefetch.double_buffer(generator)


@pytest.mark.parametrize(
    "chain",
    [
        prefetch.double_buffer,
        kept,
        lambda f: prefetch.double_buffer(prefetch.py_prefetch(f)),
        lambda f: Pipeline(f).prefetch().take(N).prefetch_to_device(),
        on_a_worker,
    ],
)
def test_a_shared_array_is_copied_once_on_its_way_to_the_devices(chain, monkeypatch):
    copies = []

    def counted(target, source, memory):
        copies.append(int(source.flat[0]))
        target[...] = source

    def source():
        x = np.zeros((support.DEVICES, 2**18), np.float32)
        for i in itertools.count():
            x[:] = i
            yield x

    for module in (ownership, transfer):
        monkeypatch.setattr(module, "copy_into", counted)
    batches = list(itertools.islice(chain(source), N))
    assert [np.asarray(batch).max() for batch in batches] == list(range(N))
    assert sorted(i for i in copies if i < N) == list(range(N))
