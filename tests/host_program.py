"""What each process of test_hosts.py runs. Every check ends by printing its name."""

import json
import os
import random
import sys
import threading
import time
import traceback
import warnings

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import prefetch
from prefetch import DataLoader, Hosts, Pipeline

ADDRESS, COUNT, INDEX = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(
    ADDRESS, COUNT, INDEX, coordinator_bind_address=ADDRESS, cluster_detection_method="deactivate"
)
DEVICES = np.array(jax.devices())
MESH = jax.sharding.Mesh(DEVICES, ("data",))
ROWS = jax.NamedSharding(MESH, jax.P("data"))
STACKED = jax.NamedSharding(MESH, jax.P(None, "data"))
EVERYWHERE = jax.NamedSharding(MESH, jax.P())
DELAYS = random.Random(INDEX)
N = 37
CHECKS = []


def check(fn):
    CHECKS.append(fn)


def late(value):
    time.sleep(DELAYS.random() * 0.004)
    return value


class Dataset:
    def __init__(self, n):
        self.n, self.reads = n, []

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        self.reads.append(i)
        return late({"i": i})


@jax.jit
def counts(batch):
    """How often each example is unmasked in a global batch: a collective."""
    return (jax.nn.one_hot(batch["i"], N) * batch["mask"][:, None]).sum(axis=0)


def total(batches):
    steps = [np.asarray(counts(late(batch))) for batch in batches]
    return len(steps), np.sum(steps, axis=0).tolist()


def once(n):
    return [1] * n + [0] * (N - n)


def loader(dataset, hosts):
    return DataLoader(
        dataset, 8, True, num_workers=INDEX, processes=False, pad_last=True, hosts=hosts
    )


@check
def every_example_counts_once_under_jit():
    for n in (N, 1):
        dataset = Dataset(n)
        batches = loader(dataset, Hosts.current()).prefetch_to_device(sharding=ROWS)
        assert total(batches) == (-(-n // 8), once(n))
        assert len(dataset.reads) <= -(-n // 8) * 8 // COUNT + 1  # All read one for its layout.


@check
def every_example_counts_once_under_pmap():
    step = jax.pmap(lambda batch: jax.lax.psum(counts(batch), "i"), "i")
    batches = loader(Dataset(N), Hosts.current()).shard().prefetch_to_device()
    assert sum(np.asarray(prefetch.get_first(step(batch))) for batch in batches).tolist() == once(N)
    summed = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(prefetch.replicate(1))
    assert prefetch.unreplicate(summed) == len(DEVICES)


@check
def global_batches_are_those_of_one_host_on_any_mesh():
    expected = [batch["i"].tolist() for batch in loader(Dataset(N), None)]
    for devices, spec, hosts in (
        (DEVICES[::-1].reshape(-1, 1), jax.P("a"), Hosts(COUNT - 1 - INDEX, COUNT)),
        (DEVICES.reshape(2, -1), jax.P("a"), Hosts(2 * INDEX // COUNT, 2)),
        (DEVICES.reshape(-1, 2), jax.P("b"), Hosts(0, 1)),
        (DEVICES.reshape(-1, 2), jax.P(), Hosts(0, 1)),
    ):
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("a", "b")), spec)
        assert Hosts.of(sharding) == hosts
        whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(sharding.mesh, jax.P()))
        batches = loader(Dataset(N), hosts).prefetch_to_device(sharding=sharding)
        assert [np.asarray(whole(batch["i"])).tolist() for batch in batches] == expected


@check
def a_layout_that_interleaves_hosts_is_refused():
    mesh = jax.sharding.Mesh(DEVICES.reshape(-1, 2).T.ravel(), ("data",))
    with pytest.raises(ValueError, match="unbroken"), jax.set_mesh(mesh):
        Hosts.of(jax.P("data"))


@check
def placing_takes_no_collective():
    if INDEX == 0:  # A collective would wait for the others, or pair with their next one.
        batch = {
            "x": np.ones(2),
            "jax": jax.numpy.ones(2),
            "key": jax.random.split(jax.random.key(0)),
        }
        for sharding in (ROWS, jax.NamedSharding(MESH, jax.P())):
            placed = next(prefetch.prefetch_to_device([batch], sharding=sharding))
            assert prefetch.to_device(placed, sharding=sharding)["key"].sharding.num_devices > 2
        with pytest.raises(ValueError, match="would take a collective"):
            prefetch.to_device(placed, sharding=ROWS)


def accumulate(stack):
    return jax.lax.scan(lambda sums, batch: (sums + counts(batch), 0), np.zeros(N), stack)[0]


def shares():
    """Two pipelines that hold this host's part of each batch of 8."""
    own = Pipeline([{"i": i} for i in range(N)]).for_host(Hosts.current())
    indexed = DataLoader(Dataset(N), 8, pad_last=True, hosts=Hosts.current())
    return indexed, own.batch(8 // COUNT, pad_last=True)


@check
def every_example_of_a_stack_counts_once():
    step = jax.jit(accumulate)
    pmapped = jax.pmap(lambda stack: jax.lax.psum(accumulate(stack), "i"), "i")
    for share in shares():
        stacks = share.stack(3)
        placed = list(stacks.prefetch_to_device(sharding=STACKED).sync_hosts())
        assert [stack["i"].shape for stack in placed] == [(3, 8)] * 2
        assert sum(np.asarray(step(stack)) for stack in placed).tolist() == once(N)
        sharded = stacks.shard(axis=1)
        sums = [prefetch.get_first(pmapped(stack)) for stack in sharded.prefetch_to_device()]
        assert np.sum(sums, axis=0).tolist() == once(N)
        whole = jax.jit(lambda stack: jax.vmap(accumulate)(stack).sum(axis=0))
        sums = [whole(stack) for stack in sharded.prefetch_to_device(sharding=ROWS)]
        assert np.sum(sums, axis=0).tolist() == once(N)


@check
def batch_axis_says_where_the_hosts_rows_lie():
    whole = jax.jit(lambda x: x, out_shardings=EVERYWHERE)
    expected = np.arange(64).reshape(2, 2, 16).tolist()
    pairs = DataLoader(range(64), 16, hosts=Hosts.of(ROWS)).batch(2)
    for placed in (
        pairs.prefetch_to_device(sharding=STACKED, batch_axis=1),
        (prefetch.to_device(pair, sharding=STACKED, batch_axis=1) for pair in pairs),
        DataLoader(range(64), 16).batch(2).prefetch_to_device(sharding=STACKED),  # All read all.
    ):
        assert [np.asarray(whole(pair)).tolist() for pair in placed] == expected


@check
def a_share_is_known_through_a_function_that_makes_it():
    def build():
        return shares()[0].stack(3)

    def wrappers():
        yield Pipeline(build)
        yield prefetch.py_prefetch(build)
        yield prefetch.py_prefetch(lambda: prefetch.py_prefetch(build))
        yield Pipeline([0]).flat_map(lambda _: build())
        yield Pipeline([0]).flat_map(lambda _: Pipeline(build))
        yield Pipeline([0]).interleave(lambda _: iter(build()), workers=1)

    for stacks in wrappers():
        with pytest.raises(ValueError, match="shares.*batch_axis="):
            next(prefetch.prefetch_to_device(stacks, sharding=STACKED))
    step = jax.jit(accumulate)
    for stacks in wrappers():
        placed = prefetch.prefetch_to_device(stacks, sharding=STACKED, batch_axis=1)
        assert sum(np.asarray(step(stack)) for stack in placed).tolist() == once(N)
    tables = Pipeline([np.arange(3)]).prefetch_to_device(0, sharding=EVERYWHERE)
    assert next(iter(Pipeline.zip([Pipeline(build), tables])))[1].shape == (3,)
    assert len(list(tables.flat_map(lambda _: build()).repeat(2))) == 4


@check
def a_share_is_never_placed_as_the_whole():
    def first(pipeline, sharding):
        return next(iter(pipeline.prefetch_to_device(sharding=sharding)))

    def with_extras(batch):
        return {**batch, "table": np.arange(9), "step": 3}

    mixed = {"i": ROWS, "mask": EVERYWHERE, "table": EVERYWHERE, "step": EVERYWHERE}
    for share in shares():
        for pipeline, sharding in (
            (share.batch(2), STACKED),
            (share.stack(2 * COUNT), ROWS),
            (share, EVERYWHERE),
            (share.map(with_extras), EVERYWHERE),
            (share.map(with_extras), mixed),
        ):
            with pytest.raises(ValueError, match=r"shares.*stack\(\).*batch_axis=.*Hosts.of"):
                first(pipeline, sharding)
        batch = first(share.map(with_extras), {**mixed, "mask": ROWS})
        assert batch["table"].shape == (9,) and batch["step"].sharding == EVERYWHERE
        assert first(share, jax.local_devices()[0])["i"].shape == (8 // COUNT,)
    with pytest.raises(ValueError, match=r"batch\['mask'\]"):
        first(shares()[0], mixed)


@check
def a_loader_with_no_hosts_is_refused_where_the_hosts_split_the_rows():
    def first(batches, sharding=ROWS):
        return next(prefetch.prefetch_to_device(batches, sharding=sharding))

    plain = DataLoader(range(64), 4)
    split = DataLoader(range(64), 4 * COUNT, hosts=Hosts.current())
    for batches in (
        plain,
        iter(plain),
        lambda: plain,
        plain.map(abs).repeat().prefetch(),
        DataLoader(range(64), 4, True, num_workers=1, processes=False),
        Pipeline([0]).flat_map(lambda _: plain),
        Pipeline.mix([split, plain]),
    ):
        with pytest.raises(ValueError, match=r"no hosts=.*Hosts.of\(sharding\).*Hosts\(0, 1\)"):
            first(batches)
    for batches in (
        DataLoader(range(64), 4, hosts=Hosts(0, 1)),
        DataLoader(range(64), 4, sampler=range(INDEX, 64, COUNT)),
        plain.for_host(Hosts.current()),
        Pipeline(range(COUNT)).for_host(Hosts.current()).flat_map(lambda _: plain),
        plain.flat_map(lambda _: split),
    ):
        assert first(batches).shape == (4 * COUNT,)
    assert first(plain, EVERYWHERE).shape == first(plain, jax.local_devices()[0]).shape == (4,)


def uneven(on_end="pad", fault=lambda i: i):
    """Host 0 has the examples up to 11, in three batches. Each other host has one of its own."""
    own = range(11) if INDEX == 0 else [10 + INDEX]
    examples = Pipeline(own).map(lambda i: late({"i": fault(i)}))
    return examples.batch(4).pad_and_mask(4).prefetch_to_device(sharding=ROWS).sync_hosts(on_end)


@check
def sync_hosts_pads_or_stops():
    def donated(batches):
        for batch in batches:
            yield batch
            jax.tree.map(lambda x: x.delete(), batch)

    with jax.set_mesh(MESH):
        assert total(donated(uneven())) == (3, once(10 + COUNT))
    assert total(uneven("stop"))[0] == 1
    assert list(Pipeline([]).sync_hosts()) == []


@check
def sync_hosts_pads_pairs_on_the_host_and_for_pmap():
    pairs = Pipeline(range(2 + 2 * INDEX)).batch(2, pad_last=True)
    for pipeline in (pairs, pairs.shard().prefetch_to_device()):
        masks = [float(np.sum(mask)) for _, mask in pipeline.sync_hosts()]
        assert masks == [2] * (1 + INDEX) + [0] * (COUNT - 1 - INDEX)


@check
def sync_hosts_masks_every_part_of_a_zip():
    def batches():
        examples = Pipeline([{"i": i} for i in range(2 * COUNT + 1)])
        return examples.for_host(Hosts.current()).batch(2, pad_last=True)

    placed = Pipeline.zip([batches(), batches()]).prefetch_to_device(sharding=ROWS)
    for part in zip(*placed.sync_hosts()):
        assert total(part) == (2, once(2 * COUNT + 1))


@check
def sync_hosts_resumes_after_a_host_has_finished():
    for on_end in ("pad", "stop"):
        whole = [np.asarray(counts(batch)).tolist() for batch in uneven(on_end)]
        state = iter(uneven(on_end)).state()
        for expected in [*whole, None]:
            with uneven(on_end).iterate(state) as stream:
                batch = next(stream, None)
                assert (batch and np.asarray(counts(batch)).tolist()) == expected
                state = stream.state()


def own_rows(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def filtered(hosts):
    """The hosts' positions soon differ."""
    own = Pipeline(lambda: iter(range(200))).for_host(hosts).filter(lambda i: i % 7 > INDEX)
    return own.shuffle(4).batch(2, drop_last=True)


@check
def a_gathered_state_is_the_same_on_all_hosts_and_resumes_each():
    reversed_hosts = Hosts(COUNT - 1 - INDEX, COUNT)
    for pipeline in (
        filtered(Hosts.current()).prefetch(),
        filtered(reversed_hosts).sync_hosts("stop"),
        filtered(Hosts(INDEX % 2, 2)),
        Pipeline(lambda: iter(range(INDEX, 20))).batch(2),
    ):
        stream = iter(pipeline)
        next(stream), next(stream)
        with jax.set_mesh(MESH):
            text = json.dumps(prefetch.gather_state(stream))
        multihost_utils.assert_equal(np.frombuffer(text.encode(), np.uint8))
        assert own_rows(pipeline.iterate(text)) == own_rows(stream) != []
    stream = iter(DataLoader(range(16), 8, hosts=Hosts.current()))
    next(stream)
    state = prefetch.gather_state(stream)
    assert state == stream.state() and len(DataLoader(range(16), 8).iterate(state)) == 1


@check
def a_gathered_state_of_shards_resumes_on_another_number_of_hosts():
    def batches(hosts):
        def build(shard):
            return Pipeline(range(99)).for_host(shard).filter(lambda i: i % 5).shuffle(3).take(6)

        return Pipeline.from_shards(build, 12, hosts=hosts).batch(12 // hosts.count)

    stream = iter(batches(Hosts.current()))
    next(stream), next(stream)
    state = json.dumps(prefetch.gather_state(stream))
    expected = own_rows(batches(Hosts(0, 1)))[2:]
    for count in (1, 3):
        parts = [own_rows(batches(Hosts(i, count)).iterate(state)) for i in range(count)]
        assert np.concatenate(parts, axis=1).tolist() == expected
    stream = iter(batches(Hosts.current()).sync_hosts("stop"))
    next(stream), next(stream)
    resumed = batches(Hosts(0, 1)).sync_hosts("stop").iterate(prefetch.gather_state(stream))
    assert own_rows(resumed) == expected


@check
def a_state_that_lacks_a_host_is_an_error_on_all():
    for pipeline in (filtered(Hosts.current()), filtered(Hosts.current()).sync_hosts("stop")):
        stream = iter(pipeline)
        next(stream)
        first = prefetch.gather_state(stream)["hosts"][0]
        with pytest.raises(ValueError if INDEX else RuntimeError, match="gather_state"):
            pipeline.iterate(first)
    stream = iter(Pipeline(iter([1]) if INDEX == 1 else [1]))
    with pytest.raises(ValueError if INDEX == 1 else RuntimeError, match="cannot be resumed"):
        prefetch.gather_state(stream)
    with pytest.raises(RuntimeError, match="background thread"):
        next(prefetch.py_prefetch(lambda: [prefetch.gather_state(stream)]))


def only_on_the_last_host():
    examples = [{"i": i, "name": "n", "key": jax.random.key(i)} for i in range(6)]
    return Pipeline(examples if INDEX == COUNT - 1 else []).batch(4, pad_last=True)


@check
def sync_hosts_serves_a_host_with_no_data():
    def without_names(batches):
        return [prefetch.split_host_fields(batch)[0] for batch in batches]

    batches = only_on_the_last_host()
    placed = batches.prefetch_to_device(sharding=ROWS).sync_hosts()
    assert total(without_names(placed)) == (2, once(6))
    with iter(placed) as stream:
        next(stream)
        state = stream.state()
    assert total(without_names(placed.iterate(state))) == (1, [0] * 4 + once(2)[:-4])
    step = jax.pmap(lambda batch: jax.lax.psum(counts(batch), "i"), "i")
    for pipeline in (batches.shard(), batches.shard().prefetch_to_device()):
        sums = [prefetch.get_first(step(batch)) for batch in without_names(pipeline.sync_hosts())]
        assert np.sum(sums, axis=0).tolist() == once(6)
    device = jax.local_devices()[1]
    batch = next(iter(batches.prefetch_to_device(sharding=device).sync_hosts()))
    assert batch["i"].devices() == {device} and batch["i"].tolist() == [0, 1, 2, 3]
    assert batch["name"] == ["n"] * 4 and batch["key"][1] == jax.random.key(1)
    with pytest.raises(ValueError, match="cannot be pickled"):
        next(iter(batches.map(lambda batch: {**batch, "f": lambda: 0}).sync_hosts()))


@check
def one_hosts_fault_is_an_error_on_all():
    stream = iter(uneven(fault=lambda i: i // (i != 9)))
    next(stream), next(stream)
    with pytest.raises(RuntimeError if INDEX else ZeroDivisionError):
        next(stream)
    for on_end in ("pad", "stop"):
        with pytest.raises(ValueError, match="Shapes differ"):
            next(iter(Pipeline([1]).batch(1 + (INDEX == 1), pad_last=True).sync_hosts(on_end)))
    with pytest.raises(ValueError, match="Host 0 has no batch at all"):
        next(iter(Pipeline(range(INDEX)).batch(9, pad_last=True).sync_hosts("stop")))
    with pytest.raises(ValueError, match="needs batches with a mask"):
        next(iter(Pipeline([(np.ones(2), np.ones(2))]).sync_hosts()))
    with pytest.raises(RuntimeError, match="background thread"):
        next(prefetch.py_prefetch(iter(uneven())))


@check
def sync_hosts_finds_hosts_that_split_other_sequences():
    def steps(items):
        own = Pipeline(lambda: iter(items)) if isinstance(items, tuple) else Pipeline(items)
        batches = own.for_host(Hosts.current()).map(lambda _: {"i": 0}).batch(2, pad_last=True)
        return len(list(batches.prefetch().repeat(2).sync_hosts()))

    files = [f"/host{INDEX}/{i}.jsonl" for i in range(4 * COUNT)]
    arrays = [np.full(2, i) for i in range(4 * COUNT)]
    is_odd_one = INDEX == COUNT - 1
    for kind in (list, tuple):
        assert steps(kind(files)) == steps(kind(arrays)) == 4
        for other in (files[::-1], files[:-2] + files[:-3:-1], files[:-1]):
            with pytest.raises(ValueError, match=r"another sequence.*sorted\(os.listdir"):
                steps(kind(other if is_odd_one else files))
    with pytest.raises(ValueError, match="another sequence"):
        steps(tuple(arrays[::-1] if is_odd_one else arrays))


def named(hosts):
    ids = np.arange(13)
    columns = {"i": ids, "name": [f"n{i}" for i in ids], "time": 1.7e9 + ids}
    return DataLoader(prefetch.ArrayDataset(columns), 8, pad_last=True, hosts=hosts)


def assert_rows(outputs, ids):
    assert outputs["y"].tolist() == [[i, -i] for i in ids]
    assert outputs["name"] == [f"n{i}" for i in ids]
    assert outputs["time"].tolist() == [1.7e9 + i for i in ids]


def predict(i):
    return jax.numpy.stack([i, -i], axis=-1)


@check
def unpad_gives_this_hosts_rows_and_gather_rows_gives_all_on_any_mesh():
    for devices, spec in (
        (DEVICES[::-1].reshape(-1, 1), jax.P("a")),
        (DEVICES.reshape(2, -1), jax.P("a")),
        (DEVICES.reshape(-1, 2), jax.P("b")),
    ):
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("a", "b")), spec)
        hosts = Hosts.of(sharding)
        for on_host in (["time"], ["time", "mask"]):
            placed = named(hosts).prefetch_to_device(sharding=sharding, on_host=on_host)
            for batch, ids in zip(placed, (range(8), range(8, 13)), strict=True):
                outputs = {**batch, "y": jax.jit(predict)(batch["i"]), "step": INDEX}
                own = ids[hosts.index * 8 // hosts.count :][: 8 // hosts.count]
                assert_rows(prefetch.unpad(outputs, batch["mask"]), own)
                with jax.set_mesh(sharding.mesh):
                    everything = prefetch.gather_rows(outputs, batch["mask"])
                assert_rows(everything, ids)
                assert everything["step"] == INDEX


@check
def gather_rows_under_pmap_in_a_stack_and_of_replicated_outputs_and_keys():
    loader = named(Hosts.current())
    _, last = loader.shard().prefetch_to_device(on_host=["time"])
    outputs = {**last, "y": jax.pmap(predict)(last["i"])}
    assert_rows(prefetch.gather_rows(outputs, last["mask"]), range(8, 13))
    (stack,) = loader.stack(2).prefetch_to_device(sharding=STACKED, on_host=["time"])
    outputs = {**stack, "y": jax.jit(predict, out_shardings=EVERYWHERE)(stack["i"])}
    own = [i for i in range(13) if i % 8 // (8 // COUNT) == INDEX]
    assert_rows(prefetch.unpad(outputs, stack["mask"]), own)
    outputs["key"] = jax.jit(jax.vmap(jax.vmap(jax.random.key)))(stack["i"])
    everything = prefetch.gather_rows(outputs, stack["mask"])
    assert_rows(everything, range(13))
    assert jax.random.key_data(everything["key"])[:, 1].tolist() == list(range(13))
    assert len(prefetch.unpad(outputs["key"], stack["mask"])) == len(own)


@check
def gather_rows_leaves_out_the_batches_that_sync_hosts_adds():
    examples = [{"y": [i, -i], "name": f"n{i}", "time": 1.7e9 + i} for i in range(3)]
    batches = Pipeline(examples if INDEX else []).batch(2).pad_and_mask(2).take(1 + (INDEX == 1))
    placed = batches.prefetch_to_device(sharding=ROWS, on_host=["time"]).sync_hosts()
    for batch, ids in zip(placed, ([0, 1] * (COUNT - 1), [2]), strict=True):
        assert "time" in prefetch.split_host_fields(batch)[1]
        assert_rows(prefetch.gather_rows(batch, batch["mask"]), ids)


@check
def rows_that_would_be_paired_wrongly_are_never_silent():
    batch, _ = named(Hosts.current()).prefetch_to_device(sharding=ROWS, on_host=["time"])
    whole = jax.jit(lambda x: x, out_shardings=EVERYWHERE)
    outputs = {"i": np.asarray(whole(batch["i"])), "name": batch["name"]}
    with pytest.raises(ValueError, match=r"\['name'\] has.*not all-gathered"):
        prefetch.unpad(outputs, np.asarray(whole(batch["mask"])))
    with pytest.raises(ValueError, match="Other hosts hold.*gather_rows"):
        prefetch.unpad(batch["i"], whole(batch["mask"]))
    with pytest.raises(RuntimeError if INDEX else ValueError, match="failed on host 0|'name'"):
        prefetch.gather_rows({**batch, "name": batch["name"][INDEX == 0 :]}, batch["mask"])
    with pytest.raises(ValueError, match="different fields"):
        prefetch.gather_rows({f"i{INDEX}": batch["i"]}, batch["mask"])


def on_the_main_thread_only(*args, gather=multihost_utils.process_allgather, **options):
    assert threading.current_thread() is threading.main_thread()
    return gather(*args, **options)


multihost_utils.process_allgather = on_the_main_thread_only
warnings.simplefilter("error", RuntimeWarning)
for fn in CHECKS:
    try:
        fn()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # An ordinary exit would wait for the other hosts.
    print("passed", fn.__name__, flush=True)
print("all passed")
