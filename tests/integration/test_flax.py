import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils, serialization, struct
from flax.core import FrozenDict

import prefetch
from prefetch import Collate, Pipeline
from tests.support import DEVICES


def test_replicate_under_jit_equals_flaxs():
    same(*(jax.jit(m.replicate)({"w": np.arange(3.0)}) for m in (prefetch, jax_utils)))


def same(ours, theirs):
    chex.assert_trees_all_equal(ours, theirs, strict=True)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert type(a) is type(b)
        assert not isinstance(a, jax.Array) or a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.parametrize("devices", [None, jax.devices()[-2:]])
def test_results_equal_flaxs(devices):
    tree = FrozenDict({"w": np.arange(6.0).reshape(2, 3), "more": (jnp.int8(1), 2, None)})
    copies = prefetch.replicate(tree, devices)
    same(copies, jax_utils.replicate(tree, devices))
    same(prefetch.unreplicate(copies), jax_utils.unreplicate(copies))
    batches = [FrozenDict(x=np.full((len(devices or range(DEVICES)), 2), i)) for i in range(5)]
    same(*(list(m.prefetch_to_device(iter(batches), 2, devices)) for m in (prefetch, jax_utils)))


@pytest.mark.parametrize("rows", [1, 8, 13])
@pytest.mark.parametrize("static_return", [False, True])
def test_pad_shard_unpad_equals_flaxs(rows, static_return):
    step = jax.pmap(lambda w, batch: {"y": w * batch["x"] + 1}, in_axes=(None, 0))
    batch = {"x": np.arange(rows * 2.0).reshape(rows, 2)}
    calls = [m.pad_shard_unpad(step, static_return=static_return) for m in (prefetch, jax_utils)]
    same(*(call(3, batch, min_device_batch=2) for call in calls))


def test_a_flax_struct_with_static_fields_that_differ_is_refused():
    @struct.dataclass
    class Audio:
        wave: np.ndarray
        rate: int = struct.field(pytree_node=False)

    with pytest.raises(ValueError, match="8000.*44100"):
        Collate()([Audio(np.ones(2), 8000), Audio(np.ones(2), 44100)])


@pytest.mark.parametrize("wrap", [json.dumps, lambda state: state], ids=["text", "dict"])
def test_a_state_survives_flaxs_serialisation(wrap):
    pipeline = Pipeline.mix([Pipeline(range(9)), Pipeline("abc")], stop="all").shuffle(4)
    stream = iter(pipeline)
    next(stream)
    saved = serialization.to_bytes({"params": np.ones(2), "input": wrap(stream.state())})
    assert list(pipeline.iterate(serialization.msgpack_restore(saved)["input"])) == list(stream)
