"""Placement: where the data lands, and that it is safe there."""

import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prefetch
from prefetch import Pipeline, prefetch_to_device, to_device
from tests import support
from tests.support import DEVICES, plain

P = jax.P
MESH = support.mesh((4, 2), ("data", "model"))
TARGETS = {
    "pmap": None,
    "device": jax.devices()[2],
    "rows": jax.NamedSharding(MESH, P("data")),
    "both axes": jax.NamedSharding(MESH, P("data", "model")),
    "replicated": jax.NamedSharding(MESH, P()),
}
targets = pytest.mark.parametrize("sharding", TARGETS.values(), ids=TARGETS)


def batches():
    for start in range(0, 37, 16):
        yield {"x": np.arange(start, min(start + 16, 37), dtype=np.float32)}


def test_pmap_counts_every_example_once_with_one_trace_and_no_transfer():
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def body(batch):
        total = jax.lax.psum((batch["x"] * batch["mask"]).sum(), "i")
        return jax.tree.map(lambda x: x + 1, batch), total

    step, totals = jax.pmap(body, "i", donate_argnums=0), []
    for batch in Pipeline(batches).pad_and_mask(16, fill=7).shard().prefetch_to_device():
        with jax.transfer_guard("disallow_explicit"):
            totals.append(step(batch)[1])
        assert batch["x"].is_deleted()
    assert np.sum(totals, axis=0).tolist() == [sum(range(37))] * DEVICES
    with jax.transfer_guard("disallow_explicit"), pytest.raises(Exception, match="transfer"):
        jax.pmap(abs)(np.ones(DEVICES))  # The guard can fail.


@pytest.mark.parametrize("explicit", [False, True])
def test_jit_on_a_mesh_takes_the_batches_with_no_transfer(explicit):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    step = jax.jit(lambda batch: (batch["x"] * batch["mask"]).sum())
    pipeline = Pipeline(batches).pad_and_mask(16).prefetch_to_device(sharding=P("data"))
    with jax.set_mesh(jax.make_mesh((DEVICES,), ("data",), (kind,))):
        with jax.transfer_guard("disallow_explicit"):
            totals = [step(batch) for batch in pipeline]
    assert sum(map(float, totals)) == sum(range(37))


def test_a_spec_uses_the_mesh_of_the_stream_or_else_of_the_call():
    with jax.set_mesh(MESH):
        pipeline = Pipeline([np.ones(8)]).prefetch_to_device(sharding=P("data"))
    assert next(iter(pipeline)).sharding.mesh == MESH
    with jax.set_mesh(support.mesh()):
        stream = iter(pipeline)
    assert next(stream).sharding.mesh == support.mesh()
    with pytest.raises(ValueError, match="set_mesh"):
        iter(Pipeline([]).prefetch_to_device(sharding=P("data")))


@pytest.mark.parametrize("devices", [None, 3, jax.devices()[::-2]])
def test_row_i_goes_to_device_i(devices):
    chosen = jax.devices()[:devices] if not isinstance(devices, list) else devices
    placed = to_device(np.arange(len(chosen)), devices)
    assert {s.device: int(s.data[0]) for s in placed.addressable_shards} == {
        device: i for i, device in enumerate(chosen)
    }
    with jax.transfer_guard("disallow_explicit"):
        jax.pmap(lambda x: x + 1, devices=chosen)(placed)


def test_a_tree_prefix_of_shardings():
    batch = {"in": {"a": np.ones((4, 2)), "b": np.ones(4)}, "out": (np.ones(3), "text")}
    with jax.set_mesh(MESH):
        placed = to_device(batch, sharding={"in": P("data"), "out": (jax.devices()[5], None)})
        assert placed["in"]["a"].sharding == placed["in"]["b"].sharding == TARGETS["rows"]
        assert placed["out"][0].devices() == {jax.devices()[5]}
        with pytest.raises(ValueError, match=r"none for batch\['out'\]\[0\]"):
            to_device(batch, sharding={"in": P()})
        with pytest.raises(ValueError, match=r"(?s)batch\['out'\]\[0\] has 3 rows.*batch, 4\)"):
            to_device(batch, sharding=P("data"))
        with pytest.raises(ValueError, match=r"batch\['b'\] has shape \(4,\).*axis 1"):
            to_device(batch["in"], sharding=P("data", "model"))


@targets
@pytest.mark.parametrize("offset", [0, 4], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("wrap", [np.asarray, jax.device_put], ids=["numpy", "jax"])
def test_the_source_may_overwrite_its_buffer_at_once(sharding, offset, wrap):
    def source():
        buffer = support.aligned((DEVICES, 1 << 16), offset=offset)
        for i in range(6):
            buffer[...] = i
            yield wrap(buffer)

    for i, batch in enumerate(list(prefetch_to_device(source, sharding=sharding))):
        assert (np.asarray(batch) == i).all()
        assert sharding is None or sharding in (batch.sharding, *batch.devices())


def test_jax_alone_does_share_an_aligned_buffer():
    buffer = support.aligned((DEVICES, 64))
    placed = jax.device_put(buffer, may_alias=False).block_until_ready()
    buffer += 1
    assert np.asarray(placed).min() == 1


@targets
def test_donating_the_result_leaves_the_original(sharding):
    original = to_device(np.ones((DEVICES, 64), np.float32), sharding=sharding)
    out = jax.jit(lambda x: x + 1, donate_argnums=0)(to_device(original, sharding=sharding))
    assert all((np.asarray(shard.data) == 2).all() for shard in out.addressable_shards)
    assert (np.asarray(original) == 1).all()


@targets
def test_the_path_for_arrays_on_an_accelerator_gives_the_same_result(sharding, monkeypatch):
    array = jnp.arange(16).reshape(8, 2)
    expected = to_device(array, sharding=sharding)
    monkeypatch.setattr("prefetch._devices.transfer._on_accelerator", lambda _: True)
    placed = to_device(array, sharding=sharding)
    assert plain(placed) == plain(expected) and placed.sharding == expected.sharding


@pytest.mark.parametrize("size", [0, 1, 2])
def test_the_transfer_is_made_ahead_on_the_background_thread(size, monkeypatch):
    threads, make = [], jax.make_array_from_callback

    def recording(*args):
        threads.append(threading.current_thread())
        return make(*args)

    monkeypatch.setattr(jax, "make_array_from_callback", recording)
    source = [np.ones(DEVICES)] * 9
    with (
        prefetch.double_buffer(source) if size == 1 else prefetch_to_device(source, size) as stream
    ):
        next(stream)
        if size:
            support.wait_until_full(stream)
        assert len(threads) == 1 + size
        assert (threading.current_thread() in threads) == (size == 0)
        assert bool(support.our_threads()) == (size > 0)


def test_double_buffer_on_gpu(monkeypatch):
    source = [np.ones(DEVICES)]
    assert prefetch.double_buffer_on_gpu(source) is source
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert isinstance(next(prefetch.double_buffer_on_gpu(source)), jax.Array)


def test_arrays_with_no_elements_are_placed():
    assert to_device(np.zeros((DEVICES, 0), int)).shape == (DEVICES, 0)


def test_only_a_batch_that_no_user_code_has_seen_is_placed_without_a_copy(monkeypatch):
    buffer, seen = support.aligned((DEVICES, 1 << 12)), []

    def keep(batch):
        seen.append(batch)
        return True

    loader = prefetch.DataLoader(buffer, DEVICES, num_workers=1)
    for pipeline in (
        loader.filter(keep),
        loader.map(lambda batch: keep(batch) and batch),
        prefetch.DataLoader(buffer, DEVICES, collate_fn=lambda _: keep(buffer) and buffer),
    ):
        (placed,) = pipeline.take(1).prefetch_to_device()
        seen[-1] += 1
        assert not np.asarray(placed).any()
    monkeypatch.setattr("prefetch._devices.transfer.copy_into", None)
    (placed,) = loader.repeat().take(1).shard().prefetch_to_device()
    buffer += 1
    assert (np.asarray(placed) == 1).all()


def test_the_device_stage_keeps_no_more_than_the_batch_in_use_and_those_ahead():
    def live():
        return sum(array.shape == (DEVICES, 77) for array in jax.live_arrays())

    with prefetch_to_device([np.ones((DEVICES, 77))] * 99, 2) as stream:
        for _ in range(9):
            next(stream)
            support.wait_until_full(stream)
            assert live() <= 3
    assert live() == 0


@targets
def test_large_memory_is_reused_but_never_while_any_view_of_a_batch_lives(sharding):
    keepers = [lambda x: x, np.asarray, lambda x: x.addressable_shards[-1].data, jax.jit(abs)]
    keepers += [lambda x: np.asarray(x.addressable_shards[0].data)[:1], lambda x: None]
    batches = (np.full((DEVICES, 1 << 17), i, np.uint8) for i in range(36))
    stream = prefetch_to_device(batches, 1, sharding=sharding)
    kept = [keepers[i % 6](batch) for i, batch in enumerate(stream)]
    assert all(x is None or (np.asarray(x) == i).all() for i, x in enumerate(kept))
