import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prefetch
from tests import support
from tests.support import DEVICES, plain

firsts = pytest.mark.parametrize("first", [prefetch.get_first, prefetch.unreplicate])


@pytest.mark.parametrize("broadcast", [prefetch.replicate, prefetch.bcast_local_devices])
def test_every_kind_of_leaf_broadcasts(broadcast):
    tree = {"a": [1, 2.5, True], "b": np.ones((2, 3)), "c": jnp.int8(3), "none": None, "empty": {}}
    copies = broadcast(tree)
    chex.assert_tree_shape_prefix(copies, (DEVICES,))
    chex.assert_type(copies["a"], [jnp.int32, jnp.float32, jnp.bool_])
    with jax.transfer_guard("disallow_explicit"):
        out = jax.pmap(lambda x: x)(copies)
    assert plain(prefetch.get_first(out)) == plain(tree)
    assert broadcast(None) is None and broadcast({}) == {}
    key = jax.random.key(3)
    assert prefetch.get_first(broadcast(key)) == key


def test_broadcast_copies_are_independent_of_the_original_and_of_each_other():
    original = support.aligned(64)
    copies = prefetch.replicate(original)
    original += 100
    step = jax.pmap(lambda x: x + jax.lax.axis_index("i"), "i", donate_argnums=0)
    assert np.asarray(step(copies))[:, 0].tolist() == list(range(DEVICES))


def test_broadcast_refuses_what_it_would_change():
    with pytest.raises(ValueError, match=r"tree\['step'\] is int64"):
        prefetch.replicate({"step": 2**40})
    with pytest.raises(TypeError, match=r"tree\[0\] is a str"):
        prefetch.replicate(["name"])


@firsts
@pytest.mark.parametrize("devices", [1, DEVICES])
@pytest.mark.parametrize("under_mesh", [False, True])
def test_the_first_copy_moves_nothing_and_survives_donation(first, devices, under_mesh):
    tree = prefetch.to_device({"w": np.arange(4.0 * devices).reshape(devices, 4)}, devices)
    with jax.set_mesh(support.mesh()) if under_mesh else contextlib.nullcontext():
        with jax.transfer_guard("disallow_explicit"):
            kept = first(tree)
    jax.pmap(lambda t: jax.tree.map(lambda x: x + 1, t), donate_argnums=0)(tree)
    assert tree["w"].is_deleted() and plain(kept) == {"w": [0, 1, 2, 3]}


@firsts
def test_the_first_copy_of_arrays_that_are_not_in_pmaps_layout(first):
    x = np.arange(64).reshape(8, 8)
    mesh = support.mesh((-1, 2 - DEVICES % 2), ("a", "b"))
    placed = [jax.device_put(x, jax.NamedSharding(mesh, s)) for s in (jax.P("a"), jax.P("a", "b"))]
    assert plain(first([x, jnp.asarray(x), *placed])) == [list(range(8))] * 4
    assert plain(jax.jit(first)(x)) == list(range(8))


@firsts
@pytest.mark.parametrize("value", [np.arange(3), 2.5])
def test_the_first_copy_mixes_with_any_placed_array_in_a_jitted_call(first, value):
    copies = prefetch.replicate(value)
    others = [copies, jax.device_put(value, jax.devices()[0])]
    others.append(jax.device_put(value, jax.NamedSharding(support.mesh(), jax.P())))
    for other in others:
        assert (np.asarray(jax.jit(jnp.add)(first(copies), other)) == 2 * value).all()
    assert plain(jax.jit(lambda: first(copies) * 2)()) == plain(2 * value)


@pytest.mark.parametrize("broadcast", [prefetch.replicate, prefetch.bcast_local_devices])
def test_broadcast_works_under_jit_and_eval_shape(broadcast):
    constant = jnp.arange(2)

    def init(weights, key):
        return broadcast({"w": 2 * weights, "key": key, "step": 0, "constant": constant})

    arguments = np.ones(3), jax.random.key(1)
    expected = init(*arguments)
    chex.assert_trees_all_equal(jax.jit(init)(*arguments), expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(init, *arguments), expected)


def test_broadcast_works_under_a_transfer_guard():
    tree = [1, np.ones(2), jnp.ones(2)]
    with jax.transfer_guard("disallow"):
        copies = prefetch.replicate(tree)
    assert plain(prefetch.get_first(copies)) == plain(tree)


@pytest.mark.eight_devices
def test_unreplicate_gives_leaves_with_no_device_axis_whole():
    replicated = jax.device_put(np.arange(3), jax.NamedSharding(support.mesh(), jax.P()))
    assert plain(prefetch.unreplicate([replicated, jnp.array(2), 5])) == [[0, 1, 2], 2, 5]
    assert plain(prefetch.get_first(replicated)) == 0


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 16])
def test_pad_shard_unpad(rows):
    shapes = []

    def forward(weight, batch, *, shift, name):
        shapes.append(batch["x"].shape)
        return {name: weight * batch["x"] + shift}

    call = prefetch.pad_shard_unpad(forward, static_argnames=("name",))
    x = np.arange(rows)
    for least in (None, 1, 5):
        out = call(10, {"x": jnp.asarray(x)}, shift=x, name="y", min_device_batch=least)
        assert isinstance(out["y"], np.ndarray) and plain(out) == {"y": (11 * x).tolist()}
    each = -(-rows // DEVICES)
    assert shapes == [(DEVICES, each)] * 2 + [(DEVICES, max(each, 5))]


def test_pad_shard_unpad_with_a_static_return_and_with_unequal_rows():
    call = prefetch.pad_shard_unpad(lambda a, b: a + b, static_argnums=(), static_return=True)
    assert plain(call(np.ones(1), np.ones(1))) == [[2]] + [[0]] * (DEVICES - 1)
    with pytest.raises(ValueError, match=r"arguments\[1\] has 3 rows, but arguments\[0\] has 2"):
        call(np.ones(2), np.ones(3))
