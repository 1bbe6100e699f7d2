import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import prefetch
from prefetch import prefetch_to_device, to_device
from tests import support
from tests.devices.support import LAST, MESH, TARGETS, P
from tests.support import DEVICES, plain

targets = pytest.mark.parametrize("sharding", TARGETS.values(), ids=TARGETS)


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


def test_arrays_with_no_elements_are_placed():
    assert to_device(np.zeros((DEVICES, 0), int)).shape == (DEVICES, 0)


def test_only_a_batch_that_no_user_code_has_seen_is_placed_without_a_copy(monkeypatch):
    buffer, seen = support.aligned((DEVICES, 1 << 12)), []

    def keep(batch):
        seen.append(batch)
        return True

    loader = prefetch.DataLoader(buffer, DEVICES, num_workers=1, processes=False)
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
