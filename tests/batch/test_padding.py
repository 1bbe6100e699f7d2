import contextlib

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import prefetch
from prefetch import (
    Pipeline,
    pad_and_mask,
    shard,
    to_device,
    unpad,
    unshard,
)
from tests import support
from tests.batch.support import PADDED, X
from tests.devices.support import LAST, P
from tests.support import DEVICES, plain


@hypothesis.given(
    hnp.arrays(
        st.sampled_from("?bHf"), hnp.array_shapes(min_side=0, max_side=6), fill=st.nothing()
    ),
    st.integers(1, 4),
    st.integers(0, 2),
)
def test_unpad_undoes_padding_and_sharding(array, devices, spare):
    size = devices * (len(array) // devices + 1 + spare)
    padded, mask = pad_and_mask(array, size)
    chex.assert_type(mask, np.float32)
    chex.assert_shape(shard(padded, devices), (devices, size // devices, *array.shape[1:]))
    np.testing.assert_array_equal(unshard(shard(padded, devices)), padded, strict=True)
    for back in (unpad(padded, mask), unpad(*shard((padded, mask), devices))):
        np.testing.assert_array_equal(back, array, strict=True)


def test_fills():
    assert plain(pad_and_mask(X, 4, fill="edge")[0][3]) == [5, 6]
    assert plain(pad_and_mask(jnp.asarray(X), 4, fill=-1)[0][3]) == [-1, -1]
    assert np.isnan(pad_and_mask(X / 2, 4, fill=np.nan)[0][3]).all()


@pytest.mark.parametrize("fill", [0, 9, "edge"])
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_weights_are_kept_with_zeros_in_the_new_rows(fill, kind):
    batch = {"x": X, "w": kind(X, np.float16)}
    padded = pad_and_mask(batch, 8, mask_key="w", fill=fill)
    assert list(padded) == ["x", "w"] and plain(padded["w"]) == PADDED
    chex.assert_type(padded["w"], np.float16)
    assert plain(pad_and_mask(batch, 4, mask_key="new")["new"]) == [1, 1, 1, 0]


def test_jax_arrays_are_padded_under_a_transfer_guard():
    batch = {"w": jax.numpy.ones(2), "key": jax.random.split(jax.random.key(0), 2)}
    with jax.transfer_guard("disallow"):
        padded = prefetch.pad_and_mask(batch, 3, mask_key="w")
    assert padded["w"].tolist() == [1, 1, 0] and padded["key"].shape == (3,)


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


def test_the_smallest_size_that_fits_is_taken():
    batches = [{"x": np.ones(rows)} for rows in (1, 2, 3, 8)]
    for padded in (
        [pad_and_mask(batch, (8, 2, 4)) for batch in batches],
        list(Pipeline(batches).pad_and_mask(iter([2, 4, 8]))),
    ):
        assert [len(batch["x"]) for batch in padded] == [2, 2, 4, 8]
        assert [batch["mask"].sum() for batch in padded] == [1, 2, 3, 8]
    with pytest.raises(ValueError, match="8 rows, too many to pad to 4"):
        pad_and_mask(batches[-1], [4, 2])
    with pytest.raises(ValueError, match="at least one"):
        Pipeline(batches).pad_and_mask([])


def test_a_fill_for_each_key():
    batch = {"label": [1], "x": {"a": [2], "b": [3], "c": jnp.array([4])}, "rest": [5]}
    fill = {"label": -100, "x": "edge", "x.b": 9}
    expected = {"label": [1, -100], "x": {"a": [2, 2], "b": [3, 9], "c": [4, 4]}, "rest": [5, 0]}
    for padded in (
        pad_and_mask(batch, 2, fill=fill),
        *Pipeline([batch]).pad_and_mask(2, fill=fill),
    ):
        assert plain(padded) == {**expected, "mask": [1, 0]}
    assert plain(pad_and_mask((X[0], X[1]), 3, fill={1: 7})[0]) == ([1, 2, 0], [3, 4, 7])
    with pytest.raises(ValueError, match="fill names 'labels'.*'label'"):
        pad_and_mask(batch, 1, fill={"labels": 0})
    with pytest.raises(ValueError, match="fill must be"):
        Pipeline([]).pad_and_mask(2, fill={"label": "zero"})
