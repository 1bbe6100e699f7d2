import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import prefetch
from prefetch import ArrayDataset, Collate, Concat, DataLoader, Pipeline
from tests import support
from tests.batch.support import ONES
from tests.support import DEVICES, plain, read

SIZE = 2 * DEVICES


@hypothesis.given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_every_example_is_unmasked_once_and_in_order(count, size, n, as_dicts):
    examples = [{"i": i} if as_dicts else i for i in range(count)]
    stacks = Pipeline(examples).batch(size, pad_last=True).stack(n)
    pairs = [(stack["i"], stack["mask"]) if as_dicts else stack for stack in stacks]
    assert len(pairs) == len(stacks) and {ids.shape for ids, _ in pairs} == {(n, size)}
    assert [i for pair in pairs for i in prefetch.unpad(*pair)] == list(range(count))


@pytest.mark.parametrize("kind", ["jit", "pmap"])
def test_accumulated_gradients_equal_those_of_all_the_data(kind):
    x = np.linspace(1, 2, 4 * SIZE + 1, dtype=np.float32)
    gradient = jax.grad(lambda w, batch: (jnp.log(w * batch["x"]) ** 2 * batch["mask"]).sum())

    def accumulate(stack):
        return jax.lax.scan(lambda total, batch: (total + gradient(2.0, batch), 0), 0.0, stack)[0]

    stacks = DataLoader(ArrayDataset({"x": x}), SIZE, shuffle=True, pad_last=True).stack(3)
    if kind == "jit":
        step = jax.jit(accumulate)
        sharding = jax.NamedSharding(support.mesh(), jax.P(None, "data"))
        placed = stacks.prefetch_to_device(sharding=sharding)
    else:
        step = jax.pmap(accumulate)
        placed = stacks.shard(axis=1).prefetch_to_device()
    total = sum(np.sum(step(stack)) for stack in placed)
    assert total == pytest.approx(float(gradient(2.0, {"x": x, "mask": 1})), rel=1e-4)


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_shard_on_an_axis_gives_each_device_its_rows_of_every_batch(kind):
    stack = np.arange(3 * 4 * 5).reshape(3, 4, 5)
    sharded = prefetch.shard(kind(stack), 2, axis=1)
    assert plain(sharded) == [stack[:, :2].tolist(), stack[:, 2:].tolist()]
    with pytest.raises(ValueError, match=r"batch has 4 rows, which 3 devices"):
        prefetch.shard(stack, 3, axis=1)
    with pytest.raises(ValueError, match=r"no axis 1.*stack\(\)"):
        prefetch.shard(np.ones(4), 2, axis=1)


def test_host_fields_become_a_list_that_unpad_follows():
    examples = [{"i": i, "name": f"n{i}", "nothing": None} for i in range(3)]
    (stack,) = Pipeline(examples).batch(2).pad_and_mask(2).stack(3)
    assert stack["name"] == [["n0", "n1"], ["n2"], ["n2"]] and stack["nothing"] is None
    assert prefetch.unpad(stack, stack["mask"])["name"] == ["n0", "n1", "n2"]
    (numbered,) = Pipeline([{"x": np.ones(1), "step": i} for i in range(2)]).stack(2).shard(1)
    assert numbered["step"] == [0, 1]


def test_concat_groups_survive():
    collate = Collate({"t": Concat(4, groups=2)})
    stacks = Pipeline([{"t": [1]}, {"t": [2, 3]}] * 2).batch(2, collate_fn=collate).stack(2)
    (stack,) = stacks.shard(2, axis=1)
    assert plain(stack["t"]) == [[[1, 0, 0, 0]] * 2, [[2, 3, 0, 0]] * 2]
    with pytest.raises(ValueError, match=r"Concat\(groups=2\)"):
        list(stacks.shard(1, axis=1))
    with pytest.raises(ValueError, match=r"Concat\(groups=2\)"):
        prefetch.shard(next(iter(stacks))["t"][0], 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tagged:
    x: np.ndarray
    tag: str = dataclasses.field(metadata={"static": True})


ERRORS = {
    "1 of 2 batches.*drop_last=True": [(ONES, ONES)],
    "no mask": [{"x": ONES, "mask": np.ones((2, 5))}],
    r"batch\['x'\] has shape \(2,\) in batch 0.*\(1,\) in batch 1.*pad_last": [
        {"x": ONES},
        {"x": ONES[:1]},
    ],
    r"batch\['y'\] is in only one": [{"x": ONES}, {"x": ONES, "y": ONES}],
    r"shape \(2,\) in batch 0 of a group and None": [
        {"x": ONES, "y": ONES},
        {"x": ONES, "y": "text"},
    ],
    "static fields.*'a'.*'b'": [{"t": Tagged(ONES, "a")}, {"t": Tagged(ONES, "b")}],
}


@pytest.mark.parametrize(("message", "batches"), ERRORS.items(), ids=range(len(ERRORS)))
def test_batches_that_cannot_be_stacked(message, batches):
    with pytest.raises(ValueError, match=message):
        list(Pipeline(batches).stack(2))


def test_drop_last_needs_no_mask_and_dtypes_are_promoted():
    batches = [np.array([1]), np.array([2.5]), np.array([3])]
    assert read(Pipeline(batches).stack(2, drop_last=True)) == [[[1], [2.5]]]
