"""Helpers that several test files share."""

import os

import jax
import numpy as np

import prefetch
from tests.support import DEVICES

DEVICE = jax.devices()[0]


X = np.arange(20).reshape(10, 2)

FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")

N = 19
COLUMNS = {"x": [[i, -i] for i in range(N)], "name": [f"n{i}" for i in range(N)]}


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
