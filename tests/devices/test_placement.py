import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import prefetch
from prefetch import Pipeline, prefetch_to_device, to_device
from prefetch._devices import transfer
from tests import support
from tests.devices.support import MESH, TARGETS, P
from tests.support import DEVICES, plain


def test_a_spec_uses_the_mesh_of_the_stream_or_else_of_the_call():
    with jax.set_mesh(MESH):
        pipeline = Pipeline([np.ones(8)]).prefetch_to_device(sharding=P("data"))
    assert next(iter(pipeline)).sharding.mesh == MESH
    with jax.set_mesh(support.mesh()):
        stream = iter(pipeline)
    assert next(stream).sharding.mesh == support.mesh()
    with pytest.raises(ValueError, match="set_mesh"):
        iter(Pipeline([]).prefetch_to_device(sharding=P("data")))


@pytest.mark.parametrize("devices", [None, min(3, DEVICES), jax.devices()[::-2]])
def test_row_i_goes_to_device_i(devices):
    chosen = jax.devices()[:devices] if not isinstance(devices, list) else devices
    placed = to_device(np.arange(len(chosen)), devices)
    assert {s.device: int(s.data[0]) for s in placed.addressable_shards} == {
        device: i for i, device in enumerate(chosen)
    }
    with jax.transfer_guard("disallow_explicit"):
        jax.pmap(lambda x: x + 1, devices=chosen)(placed)


@pytest.mark.eight_devices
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


def test_a_format_sets_the_layout():
    x = np.arange(24.0).reshape(8, 3)
    target = Format(Layout((1, 0)), TARGETS["rows"])
    placed = to_device({"x": x}, sharding={"x": target})["x"]
    assert placed.format.layout.major_to_minor == (1, 0)
    assert placed.sharding == TARGETS["rows"] and plain(placed) == x.tolist()
    with pytest.raises(TypeError, match="has no sharding"):
        to_device(x, sharding=Format())


def test_a_spec_with_reduced_axes():
    explicit = jax.sharding.AxisType.Explicit
    grid = jax.make_mesh(MESH.devices.shape, ("data", "model"), (explicit, explicit))
    sharding = jax.NamedSharding(grid, P("data", reduced={"model"}))
    assert to_device(np.arange(8), sharding=sharding).sharding == sharding
    assert prefetch.Hosts.of(sharding) == prefetch.Hosts(0, 1)


def test_a_scalar_is_placed_only_where_it_is_named_and_the_spec_applies():
    batch = {"x": np.ones(8), "step": np.int64(3), "rate": 0.5, "rows": 4, "in": {"n": 1}, "s": "a"}
    specs = {"x": P("data"), "step": P(), "rate": P(), "rows": P("data"), "in": P(), "s": P()}
    with jax.set_mesh(MESH):
        placed = to_device(batch, sharding=specs)
        with pytest.raises(ValueError, match=r"batch\['step'\] is int64 and holds 4294967296"):
            to_device({**batch, "step": 2**32}, sharding=specs)
    assert placed["step"].sharding == placed["rate"].sharding == TARGETS["replicated"]
    assert (placed["rate"] * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
    assert plain([placed["step"], placed["rate"]]) == [3, 0.5]
    assert type(placed["rows"]) is type(placed["in"]["n"]) is int and placed["s"] == "a"


def test_each_layout_is_planned_once_and_every_batch_is_checked(monkeypatch):
    planned = []
    plan = transfer.plan
    monkeypatch.setattr(transfer, "plan", lambda *args: planned.append(args) or plan(*args))
    good = [np.ones(2, int), np.ones(3, int), np.ones(2, np.float32)] * 4
    stream = prefetch_to_device([*good, np.full(2, 2**40)], 0, sharding=jax.devices()[0])
    placed = [next(stream) for _ in good]
    assert [(x.shape, x.dtype.kind) for x in placed] == [(x.shape, x.dtype.kind) for x in good]
    with pytest.raises(ValueError, match="would wrap"):
        next(stream)
    assert len(planned) == 3


TIMES = 1.7e9 + np.arange(16.0)


def test_on_host_keeps_fields_in_numpy_and_in_their_dtype():
    batch = {
        "x": np.ones(16),
        "time": TIMES.copy(),
        "meta": {"id": 2**40 + np.arange(16), "n": [1] * 16},
    }
    options = {"sharding": TARGETS["rows"], "on_host": ["time", "meta.id"]}
    placed = [
        to_device(batch, **options),
        *prefetch_to_device([batch], **options),
        *Pipeline([batch]).prefetch_to_device(0, **options),
    ]
    batch["time"][...] = 0
    for each in placed:
        arrays, host = prefetch.split_host_fields(each)
        assert plain(arrays) == {"x": [1] * 16, "meta": {"n": [1] * 16}}
        assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(arrays))
        assert plain(host) == {"time": TIMES.tolist(), "meta": {"id": plain(batch["meta"]["id"])}}
        assert type(host["time"] - 1) is np.ndarray and type(host["time"].max()) is np.float64


def test_on_host_takes_a_container_a_position_or_one_key():
    def kept(batch, on_host):
        placed = to_device(batch, sharding=TARGETS["device"], on_host=on_host)
        return [isinstance(x, np.ndarray) for x in jax.tree.leaves(placed)]

    assert kept({"ab": {"c": TIMES, "d": TIMES}, "x": np.ones(2)}, "ab") == [True, True, False]
    assert kept((np.ones(2), TIMES), [1]) == [False, True]
    assert kept({"t": TIMES}, ["t"]) == [True]
    with pytest.raises(ValueError, match=r"on_host names 'times'.*\['time'\]"):
        kept({"time": TIMES}, ["times"])
    with pytest.raises(TypeError, match="list of keys"):
        Pipeline([]).prefetch_to_device(on_host=None)


@pytest.mark.parametrize("width", [1, 2**14])
def test_a_field_on_the_host_is_padded_stacked_sharded_and_unpadded_with_its_rows(width, stand_in):
    times = TIMES[:11, None].repeat(width, axis=1)
    loader = prefetch.DataLoader(prefetch.ArrayDataset({"i": np.arange(11), "time": times}), 8)
    batches = list(loader.pad_and_mask(8).shard().prefetch_to_device(on_host=["time"]))
    real = [prefetch.unpad(batch, batch["mask"]) for batch in batches]
    assert np.array_equal(np.concatenate([each["time"] for each in real]), times)
    (stack,) = loader.pad_and_mask(8).stack(2).shard(axis=1).prefetch_to_device(on_host=["time"])
    arrays, host = prefetch.split_host_fields(stack)
    assert np.array_equal(
        host["time"][..., -1], (1.7e9 + np.asarray(arrays["i"])) * np.asarray(arrays["mask"], float)
    )


@pytest.mark.parametrize("value", [np.arange(24.0).reshape(8, 3), jnp.ones((8, 3)), 2.5])
def test_a_format_works_under_a_mesh(value):
    rank = np.ndim(value)
    target = Format(Layout(tuple(range(rank))[::-1]), TARGETS["rows" if rank else "replicated"])
    with jax.set_mesh(MESH):
        placed = [to_device(value, sharding=target), *prefetch_to_device([value], sharding=target)]
    for each in placed:
        assert each.format.layout.major_to_minor == target.layout.major_to_minor
        assert np.array_equal(each, value)


@pytest.mark.parametrize("rows", [[1.5, True], [np.zeros(1), np.zeros(2)]], ids=["mixed", "ragged"])
def test_an_object_array_of_numbers_is_refused_unless_on_host_names_it(rows):
    batch = {"x": np.zeros(2), "y": np.fromiter(rows, object)}
    with pytest.raises(TypeError, match=r"batch\['y'\].*dtype is object"):
        to_device(batch, sharding=jax.devices()[0])
    assert to_device(batch, sharding=jax.devices()[0], on_host="y")["y"] is batch["y"]
