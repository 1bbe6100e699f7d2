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
    Collate,
    Concat,
    DataLoader,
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


@pytest.mark.parametrize(
    "names",
    [
        list("abc"),
        tuple("abc"),
        np.array(list("abc")),
        [{"n": n} for n in "abc"],
        [[n] for n in "abc"],
        [{}, {}, {}],
    ],
)
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("devices", [None, 1])
def test_unpad_drops_the_same_rows_from_a_host_field(names, size, devices):
    batch = prefetch.pad_and_mask({"y": np.arange(3), "name": names, "pair": [1.0, 2.0, 3.0]}, size)
    batch["mask"][1] = 0
    if devices:
        batch = prefetch.shard(batch, devices)
    real = unpad(batch, batch["mask"])
    assert real["y"].tolist() == [0, 2] and list(real["name"]) == [names[0], names[2]]
    assert type(real["name"]) is type(names)


@pytest.mark.parametrize("size", [3, 4])
def test_unpad_looks_into_a_list_of_records(size):
    examples = [{"y": 0, "things": [{"name": "a0"}, {"name": "b0"}]}]
    (batch,) = DataLoader(examples, size, pad_last=True)
    assert unpad(batch, batch["mask"])["things"] == [{"name": ["a0"]}, {"name": ["b0"]}]


def test_unpad_warns_where_either_level_of_a_list_of_records_could_be_the_examples():
    records = [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]
    mask = np.array([0, 1])
    with pytest.warns(RuntimeWarning, match="either could be the examples"):
        real = unpad({"y": np.arange(2), "meta": records}, mask)
    assert real["meta"] == [records[1]]
    real = unpad({"y": np.arange(2), "meta": np.array(records)}, mask)
    assert list(real["meta"]) == [records[1]]


def test_unpad_warns_of_a_joined_field_that_only_happens_to_fit_the_mask():
    collate = Collate({"x": Concat([4])})
    (batch,) = DataLoader([{"x": [1, 2, 3]}, {"x": []}], 4, pad_last=True, collate_fn=collate)
    with pytest.warns(RuntimeWarning, match="joined by Concat"):
        unpad(batch["x"], batch["mask"])
    assert unpad(batch["x"], batch["x_segment_ids"] < 2).tolist() == [1, 2, 3]


def test_unpad_leaves_a_list_that_does_not_line_up():
    outputs = {"y": np.arange(3), "real": ["a", "c"], "classes": list("vwxyz"), "sums": (1, 2, 3)}
    assert plain(unpad(outputs, np.array([1, 0, 1]))) == {**outputs, "y": [0, 2]}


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
