import jax
import numpy as np

from prefetch import pad_and_mask, shard
from tests.batch.support import X


def test_nothing_is_copied_without_need():
    assert pad_and_mask({"x": X}, 3)["x"] is X
    for array in (X, np.asfortranarray(X), X[::-1]):
        assert np.shares_memory(shard(array, [jax.devices()[0]] * 3), array)
