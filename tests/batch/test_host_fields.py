import collections

import jax
import jax.numpy as jnp
import numpy as np

from prefetch import Collate, split_host_fields
from tests.batch.support import Pair
from tests.support import plain


def test_split_host_fields():
    x = np.ones(2)
    step = jnp.array(3)
    batch = {
        "x": x,
        "id": ["a"],
        "n": 1,
        "step": step,
        "in": {"t": [1], "s": "s"},
        "p": Pair(x, "y"),
    }
    arrays, host = split_host_fields(collections.UserDict(batch))
    assert plain(arrays) == {"x": [1, 1], "step": 3, "in": {"t": [1]}, "p": ([1, 1], None)}
    assert host == {"id": ["a"], "n": 1, "in": {"s": "s"}, "p": Pair(None, "y")}
    assert arrays["x"] is x and plain(jax.jit(lambda b: b)(arrays)) == plain(arrays)
    assert split_host_fields({"id": ["a"]}) == ({}, {"id": ["a"]})
    assert split_host_fields({"x": x})[1] == {} and split_host_fields(x)[1] is None
    skipped = Collate({"raw": "skip"})([{"raw": x, "y": 1}])
    assert [list(half) for half in split_host_fields(skipped)] == [["y"], ["raw"]]
