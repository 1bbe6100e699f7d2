"""tf.data, Hugging Face datasets and grain as sources."""

import json

import datasets
import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import jax_utils

import prefetch
from prefetch import Collate, DataLoader, Pipeline
from tests.support import DEVICES, plain, read

N = 19
COLUMNS = {"x": [[i, -i] for i in range(N)], "name": [f"n{i}" for i in range(N)]}


def assert_all_arrive(batches):
    rows, names = [], []
    for batch in batches.pad_and_mask(8).shard().prefetch_to_device():
        assert isinstance(batch["x"], jax.Array) and batch["x"].shape == (DEVICES, 8 // DEVICES, 2)
        rows += prefetch.unpad(batch["x"], batch["mask"]).tolist()
        names += np.asarray(batch["name"]).astype(str).tolist()
    assert {"x": rows, "name": names} == COLUMNS


def test_tf_data():
    dataset = tf.data.Dataset.from_tensor_slices(COLUMNS)
    assert_all_arrive(Pipeline(dataset.batch(8)))
    assert_all_arrive(Pipeline(dataset.batch(8).as_numpy_iterator()))
    assert_all_arrive(Pipeline(dataset.filter(lambda _: True).as_numpy_iterator).batch(8))
    assert len(Pipeline(dataset).repeat(2)) == len(list(Pipeline(dataset).repeat(2))) == 2 * N
    assert prefetch.to_device(tf.ones(DEVICES, tf.bfloat16)).dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="no len"):
        len(Pipeline(dataset.repeat()))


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


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_a_hugging_face_table(form):
    table = datasets.Dataset.from_dict(COLUMNS).with_format(form)
    assert_all_arrive(Pipeline(lambda: table.iter(8)))
    assert_all_arrive(Pipeline(table).batch(8))
    assert_all_arrive(DataLoader(table, 8, num_workers=2))


def test_hugging_face_streaming_from_a_local_file(tmp_path):
    path = tmp_path / "data.jsonl"
    rows = [{"x": x, "name": name} for x, name in zip(*COLUMNS.values())]
    path.write_text("\n".join(map(json.dumps, rows)))
    stream = datasets.Dataset.from_json(str(path), streaming=True, cache_dir=str(tmp_path))
    assert_all_arrive(Pipeline(stream).batch(8))
    assert_all_arrive(DataLoader(stream, 8, num_workers=2))


def test_a_ragged_hugging_face_column():
    table = datasets.Dataset.from_dict({"t": [[1], [], [2, 3]]})
    (batch,) = DataLoader(table, 3, collate_fn=Collate({"t": "pad"}))
    assert plain(batch["t"]) == [[1, 0], [0, 0], [2, 3]] and batch["t"].dtype == np.int64


def test_grain():
    dataset = grain.MapDataset.range(N).map(lambda i: {"x": np.array([i, -i]), "name": f"n{i}"})
    assert_all_arrive(Pipeline(dataset.to_iter_dataset().batch(8)))
    assert_all_arrive(DataLoader(dataset, 8))
    assert len(list(Pipeline(dataset.repeat()).take(50))) == 50
