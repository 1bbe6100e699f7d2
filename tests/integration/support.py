"""Helpers that several test files share."""

import os

import jax
import numpy as np

import prefetch
from tests.support import DEVICES, plain

DEVICE = jax.devices()[0]


X = np.arange(20).reshape(10, 2)

FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")

N = 19
COLUMNS = {"x": [[i, -i] for i in range(N)], "name": [f"n{i}" for i in range(N)]}
TABLE = {
    "id": 2**40 + np.arange(3),
    "price": np.array([0.5, 1.5, 2.5], np.float32),
    "sold": np.array([True, False, False]),
    "shop": ["a", "b", "c"],
    "day": np.array(["2024-01-01", "2024-02-29", "1969-12-31"], "M8[ms]"),
}


def assert_all_arrive(batches):
    rows, names = [], []
    for batch in batches.pad_and_mask(8).shard().prefetch_to_device():
        assert isinstance(batch["x"], jax.Array) and batch["x"].shape == (DEVICES, 8 // DEVICES, 2)
        rows += prefetch.unpad(batch["x"], batch["mask"]).tolist()
        names += np.asarray(batch["name"]).astype(str).tolist()
    assert {"x": rows, "name": names} == COLUMNS


STREAMED = 900


class Counted:
    reads = 0

    def __len__(self):
        return STREAMED

    def __getitem__(self, i):
        Counted.reads += 1
        return {"i": i}


def assert_columns_keep_their_dtypes(table):
    """For a table made of `TABLE`."""
    dataset = prefetch.ArrayDataset.from_table(table)
    assert len(dataset) == 3 and dataset[1]["id"] == 2**40 + 1 and dataset[1]["shop"] == "b"
    (batch,) = prefetch.DataLoader(prefetch.Subset(dataset, [2, 0, 1]), 3)
    assert list(batch) == list(TABLE) and batch["shop"] == ["c", "a", "b"]
    assert list(batch["day"]) == list(TABLE["day"][[2, 0, 1]])
    for key in ("id", "price", "sold"):
        np.testing.assert_array_equal(batch[key], TABLE[key][[2, 0, 1]], strict=True)
    placed = prefetch.to_device(batch, sharding=DEVICE, on_host=["id"])
    assert set(prefetch.split_host_fields(placed)[0]) == {"price", "sold"}


def only_batch(table):
    (batch,) = prefetch.DataLoader(prefetch.ArrayDataset.from_table(table), 99)
    return plain(batch)
