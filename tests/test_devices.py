"""Placement: where the data lands, and that it is safe there."""

import contextlib
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import prefetch
from prefetch import Pipeline, prefetch_to_device, to_device
from prefetch._devices import routes
from prefetch._devices.mesh import on_device
from tests import support
from tests.support import DEVICES, plain

P = jax.P
MESH = support.mesh((-1, 2 - DEVICES % 2), ("data", "model"))
TARGETS = {
    "pmap": None,
    "device": jax.devices()[-1],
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


@targets
@pytest.mark.parametrize("offset", [0, 4], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("wrap", [np.asarray, jax.device_put], ids=["numpy", "jax"])
def test_the_source_may_overwrite_its_buffer_at_once(sharding, offset, wrap):
    def source():
        buffer = support.aligned((DEVICES, 1 << 16), offset=offset)
        for i in range(6):
            buffer[...] = i
            yield jax.block_until_ready(wrap(buffer))  # Its own put must have read the buffer.

    for i, batch in enumerate(list(prefetch_to_device(source, sharding=sharding))):
        assert (np.asarray(batch) == i).all()
        assert sharding is None or sharding in (batch.sharding, *batch.devices())


@pytest.mark.cpu_backend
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


LAST = on_device(jax.devices()[-1])
PLACES = {
    **{name: target for name, target in TARGETS.items() if name != "pmap"},
    "first device": jax.devices()[0],
    "replicated on another mesh": jax.NamedSharding(support.mesh(), P()),
    "reversed": jax.NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], "data"), P("data")),
    "format": Format(Layout((0, 1)), LAST),
    "format on a mesh": Format(Layout((1, 0)), TARGETS["rows"]),
    "format with no layout": Format(None, TARGETS["replicated"]),
}


@pytest.mark.parametrize("source", PLACES.values(), ids=PLACES)
def test_an_array_on_an_accelerator_moves_anywhere_and_shares_no_buffer(source, monkeypatch):
    def addresses(array):
        return {shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}

    values = np.arange(DEVICES * 4, dtype=np.float32).reshape(DEVICES, 4)
    original = to_device(values, sharding=source)
    for name, target in PLACES.items():
        expected = to_device(values, sharding=target)
        with monkeypatch.context() as patch, jax.set_mesh(MESH):
            patch.setattr("prefetch._devices.transfer._on_accelerator", lambda _: True)
            placed = to_device(original, sharding=target)
        assert addresses(placed).isdisjoint(addresses(original)), name
        assert placed.sharding.is_equivalent_to(expected.sharding, 2), name
        if getattr(target, "layout", None):
            assert placed.format.layout.major_to_minor == target.layout.major_to_minor
        assert plain(placed) == values.tolist()
        placed.delete()
    assert plain(original) == values.tolist()


AUTO = support.mesh()
EXPLICIT = jax.make_mesh((DEVICES,), ("data",), (jax.sharding.AxisType.Explicit,))
ROWS = 2 * DEVICES
COMPUTATIONS = {
    "pad": lambda x: prefetch.pad_and_mask(x, 2 * ROWS),
    "pad unevenly": lambda x: prefetch.pad_and_mask(x, ROWS + 1, fill="edge"),
    "pad with weights": lambda x: prefetch.pad_and_mask({0: x}, 2 * ROWS, mask_key=0, fill="edge"),
    "stack": lambda x: list(Pipeline([x] * 3).pad_and_mask(ROWS).stack(2)),
    "shard": lambda x: prefetch.shard(x),
    "shard in two": lambda x: prefetch.shard(x, 2, axis=1),
    "unshard": prefetch.unshard,
}


@pytest.mark.parametrize("compute", COMPUTATIONS.values(), ids=COMPUTATIONS)
@pytest.mark.parametrize("mesh", [None, AUTO, EXPLICIT], ids=["no mesh", "auto", "explicit"])
def test_batch_functions_take_an_array_wherever_it_lies_and_whatever_mesh_is_set(compute, mesh):
    values = np.arange(ROWS * 2, dtype=np.float32).reshape(ROWS, 2)
    for place in (LAST, jax.NamedSharding(AUTO, P("data")), jax.NamedSharding(EXPLICIT, P("data"))):
        array = jax.device_put(values, place)
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            result = compute(array)
        assert plain(result) == plain(compute(values))
        first = jax.tree.leaves(result)[0]
        assert first.devices() == array.devices()
        assert getattr(first.sharding, "mesh", None) == getattr(place, "mesh", None)


def test_padding_keeps_rows_split_over_an_explicit_mesh_and_works_inside_jit():
    rows = jax.NamedSharding(EXPLICIT, P("data"))
    keys = jax.device_put(jax.random.split(jax.random.key(0), DEVICES), rows)
    with jax.set_mesh(EXPLICIT):
        padded, mask = prefetch.pad_and_mask(
            [keys, to_device(np.ones(DEVICES), sharding=rows)], ROWS
        )
        assert [x.sharding for x in padded] == [rows, rows]
        assert prefetch.unpad(padded[0], mask).shape == (DEVICES,)
    with jax.set_mesh(AUTO):
        step = jax.jit(lambda x: prefetch.unshard(prefetch.shard(prefetch.pad_and_mask(x, 4), 2)))
        assert plain(step(np.ones(3))) == ([1, 1, 1, 0], [1, 1, 1, 0])


@targets
def test_the_path_for_arrays_on_an_accelerator_gives_the_same_result(sharding, monkeypatch):
    array = jnp.arange(2 * DEVICES).reshape(DEVICES, 2)
    keys = jax.random.split(jax.random.key(0), (DEVICES, 2))
    expected = to_device(array, sharding=sharding)
    monkeypatch.setattr("prefetch._devices.transfer._on_accelerator", lambda _: True)
    placed = to_device(array, sharding=sharding)
    assert plain(placed) == plain(expected) and placed.sharding == expected.sharding
    placed_keys = jax.random.key_data(to_device(keys, sharding=sharding))
    assert plain(placed_keys) == plain(jax.random.key_data(keys))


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
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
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


@targets
@pytest.mark.parametrize("size", [0, 1])
def test_placement_works_under_a_transfer_guard(sharding, size):
    keys = jax.random.split(jax.random.key(0), (8, 8))
    batch = {"numpy": np.ones((8, 8)), "jax": jnp.ones((8, 8)), "keys": keys}
    batch = jax.tree.map(lambda x: x[:DEVICES], batch)
    before = jax.config.jax_transfer_guard
    jax.config.update("jax_transfer_guard", "disallow")  # As the variable does, for every thread.
    try:
        (placed,) = prefetch_to_device([batch], size, sharding=sharding)
        with pytest.raises(Exception, match="transfer"):
            jnp.sin(np.ones(3))
    finally:
        jax.config.update("jax_transfer_guard", before or "allow")
    assert all((np.asarray(placed[name]) == 1).all() for name in ("numpy", "jax"))
    assert plain(jax.random.key_data(placed["keys"])) == plain(jax.random.key_data(batch["keys"]))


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
    plan = routes.plan
    monkeypatch.setattr(routes, "plan", lambda *args: planned.append(args) or plan(*args))
    good = [np.ones(2, int), np.ones(3, int), np.ones(2, np.float32)] * 4
    stream = prefetch_to_device([*good, np.full(2, 2**40)], 0, sharding=jax.devices()[0])
    placed = [next(stream) for _ in good]
    assert [(x.shape, x.dtype.kind) for x in placed] == [(x.shape, x.dtype.kind) for x in good]
    with pytest.raises(ValueError, match="would wrap"):
        next(stream)
    assert len(planned) == 3


class OnGpu:
    """Stands in for a CuPy array, with its bytes in host memory that JAX on CPU would share."""

    def __init__(self, array, kind=2, kind_of_clones=None):
        self.kind = kind
        self.kind_of_clones = kind_of_clones
        self.is_current = False
        self.array = support.aligned(array.shape, array.dtype)
        self.array[...] = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype
        self.min, self.max = self.array.min, self.array.max
        self.downloads = 0

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return (self.kind, 0)

    @property
    @contextlib.contextmanager
    def device(self):
        self.is_current = True
        yield
        self.is_current = False

    def astype(self, dtype, order):
        assert self.is_current
        clone = self.array.astype(dtype, order)
        return OnGpu(clone, self.kind_of_clones) if self.kind_of_clones else clone

    def get(self):
        self.downloads += 1
        return self.array.copy()


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_an_array_on_a_gpu_goes_by_dlpack_if_jax_is_there_too(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    original = OnGpu(np.arange(DEVICES * 64).reshape(DEVICES, 64))
    placed = to_device({"x": original})["x"]
    original.array[...] = 2**40
    assert placed.dtype == np.int32 and plain(placed.ravel()) == list(range(DEVICES * 64))
    assert original.downloads == (backend == "cpu")
    with pytest.raises(ValueError, match=r"batch\['x'\] is int64 and holds 1099511627776"):
        to_device({"x": original})
    assert plain(prefetch.pad_and_mask(OnGpu(np.ones(1)), 2)[0]) == [1, 0]


@pytest.mark.parametrize("kind", [2, 13])
def test_managed_memory_which_jax_refuses_goes_through_the_host(kind, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    original = OnGpu(np.arange(DEVICES), kind, kind_of_clones=13)
    assert plain(to_device(original)) == list(range(DEVICES))


def test_committed_keys_are_collated_under_a_mesh():
    keys = [jax.device_put(jax.random.key(i), jax.devices()[0]) for i in range(2)]
    with jax.set_mesh(support.mesh()):
        assert prefetch.Collate()(keys).shape == (2,)
