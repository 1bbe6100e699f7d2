"""Several batches in one step."""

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
from tests.support import DEVICES, plain, read

SIZE = 2 * DEVICES
X = np.ones(2)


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


def test_every_mask_of_a_filler_is_zero():
    examples = [{"i": 1, "w": 0.5}]
    batches = Pipeline(examples).batch(1, pad_last=True, mask_key="w").pad_and_mask(2)
    assert read(batches.stack(2)) == [
        {"i": [[1, 0], [1, 0]], "w": [[0.5, 0], [0, 0]], "mask": [[1, 0], [0, 0]]}
    ]
    pairs = Pipeline([1]).batch(1, pad_last=True).pad_and_mask(1).stack(2)
    assert read(pairs) == [(([[1], [1]], [[1], [0]]), [[1], [0]])]


def padded(as_dict):
    return DataLoader([{"x": 7} if as_dict else 7] * 3, 1, pad_last=True)


# Each pipeline, and a function that gives the masks of its batch.
MOVED_MASKS = {
    "zip": (Pipeline.zip([padded(True)] * 2), lambda b: [b[0]["mask"], b[1]["mask"]]),
    "zip of pairs": (Pipeline.zip([padded(False)] * 3), lambda b: [each[1] for each in b]),
    "zip with no mask in one": (Pipeline.zip([padded(False), [X] * 3]), lambda b: [b[0][1]]),
    "zip merged": (Pipeline.zip([padded(True)] * 2).map(lambda b: b[0]), lambda b: [b["mask"]]),
    "zip made a pair": (
        Pipeline.zip([padded(False)] * 2).map(lambda b: ((b[0][0], b[1][1]), b[0][1])),
        lambda b: [b[1]],
    ),
    "features and labels": (padded(True).map(lambda b: (b, b["x"])), lambda b: [b[0]["mask"]]),
    "last of three": (padded(True).map(lambda b: (X, X, b)), lambda b: [b[2]["mask"]]),
    "mix": (Pipeline.mix([padded(False), padded(False).take(0)], stop="all"), lambda b: [b[1]]),
}


@pytest.mark.parametrize(("pipeline", "masks_of"), MOVED_MASKS.values(), ids=MOVED_MASKS)
def test_a_filler_has_no_live_mask_wherever_that_has_moved(pipeline, masks_of):
    (stack,) = pipeline.stack(4)
    for mask in masks_of(stack):
        assert mask.tolist() == [[1], [1], [1], [0]]


def test_a_mix_of_padded_pairs_keeps_the_labels_of_its_fillers():
    pairs = DataLoader([(5, 6)], 1, pad_last=True)
    stacks = Pipeline.mix([pairs, pairs], stop="all").stack(3)
    assert read(stacks) == [(([[5]] * 3, [[6]] * 3), [[1], [1], [0]])]


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_a_pair_whose_second_is_no_longer_a_mask_warns(kind):
    swapped = padded(False).map(lambda pair: (pair[1], kind(pair[0])))
    for pipeline in (swapped.stack(4), swapped.sync_hosts()):
        with pytest.warns(RuntimeWarning, match=r"batch\[1\] is taken for the mask"):
            list(pipeline)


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
    "1 of 2 batches.*drop_last=True": [(X, X)],
    "no mask": [{"x": X, "mask": np.ones((2, 5))}],
    r"batch\['x'\] has shape \(2,\) in batch 0.*\(1,\) in batch 1.*pad_last": [
        {"x": X},
        {"x": X[:1]},
    ],
    r"batch\['y'\] is in only one": [{"x": X}, {"x": X, "y": X}],
    r"shape \(2,\) in batch 0 of a group and None": [{"x": X, "y": X}, {"x": X, "y": "text"}],
    "static fields.*'a'.*'b'": [{"t": Tagged(X, "a")}, {"t": Tagged(X, "b")}],
}


@pytest.mark.parametrize(("message", "batches"), ERRORS.items(), ids=range(len(ERRORS)))
def test_batches_that_cannot_be_stacked(message, batches):
    with pytest.raises(ValueError, match=message):
        list(Pipeline(batches).stack(2))


def test_drop_last_needs_no_mask_and_dtypes_are_promoted():
    batches = [np.array([1]), np.array([2.5]), np.array([3])]
    assert read(Pipeline(batches).stack(2, drop_last=True)) == [[[1], [2.5]]]
