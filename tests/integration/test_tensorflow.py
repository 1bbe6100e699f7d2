import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import jax_utils

import prefetch
from prefetch import Pipeline
from tests.integration.support import COLUMNS, N, assert_all_arrive
from tests.stages.support import run_for
from tests.support import DEVICES, read


def test_tf_data():
    dataset = tf.data.Dataset.from_tensor_slices(COLUMNS)
    assert_all_arrive(Pipeline(dataset.batch(8)))
    assert_all_arrive(Pipeline(dataset.batch(8).as_numpy_iterator()))
    assert_all_arrive(Pipeline(dataset.filter(lambda _: True).as_numpy_iterator).batch(8))
    assert len(Pipeline(dataset).repeat(2)) == len(list(Pipeline(dataset).repeat(2))) == 2 * N
    assert prefetch.to_device(tf.ones(DEVICES, tf.bfloat16)).dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="no len"):
        len(Pipeline(dataset.repeat()))


@pytest.mark.parametrize("field", [tf.identity, tf.strings.as_string, lambda i: tf.ragged.range(i)])
def test_a_resume_sees_that_tf_data_has_shuffled_anew(field):
    def build(seed):
        batches = tf.data.Dataset.range(400).shuffle(400, seed=seed).batch(10).map(field)
        return Pipeline(batches).map(lambda _: 0)

    _, state = run_for(build(1), 20)
    assert len(list(build(1).iterate(state))) == 20
    with pytest.raises(ValueError, match="gives other items.*strict=False"):
        next(build(2).iterate(state))


def test_the_usual_tf_data_chain_is_one_pipeline_with_the_same_numbers():
    examples = {"x": np.arange(N * 3.0).reshape(N, 3), "weights": np.linspace(0.1, 1, N)}
    dataset = tf.data.Dataset.from_tensor_slices(examples).batch(16)

    def by_hand(batch):
        batch = {key: value.numpy() for key, value in batch.items()}
        real = np.arange(16) < len(batch["x"])
        batch = {k: np.resize(v, (16, *v.shape[1:])) for k, v in batch.items()}
        batch = {"x": batch["x"] * real[:, None], "weights": batch["weights"] * real}
        return jax.tree.map(lambda v: v.reshape(DEVICES, -1, *v.shape[1:]), batch)

    ours = Pipeline(dataset).pad_and_mask(16, mask_key="weights").shard().prefetch_to_device(2)
    assert read(ours) == read(jax_utils.prefetch_to_device(map(by_hand, dataset), 2))
