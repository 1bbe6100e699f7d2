import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import ArrayDataset, Collate, DataLoader, split_host_fields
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


def test_a_list_of_arrays_is_one_column_where_the_others_show_it():
    images = [np.full((3, 2), i) for i in range(5)]
    (batch,) = DataLoader(ArrayDataset({"image": images, "y": np.arange(5)}), 5)
    assert plain(batch["image"]) == np.stack(images).tolist()
    assert len(ArrayDataset({"ragged": [np.ones(n) for n in range(1, 5)]})) == 4
    assert ArrayDataset({"y": np.arange(2), "meta": [{"a": 1}, {"a": 2}]})[1]["meta"] == {"a": 2}
    assert len(ArrayDataset({"columns": images, "y": np.arange(3)})[0]["columns"]) == 5
    assert len(ArrayDataset(images[:2])) == len(ArrayDataset({"x": tuple(images)})) == 3


@pytest.mark.parametrize("wrap", [lambda x: {"image": x}, list, lambda x: {"x": x[:3], "y": x[0]}])
def test_a_list_of_arrays_that_could_be_either_is_warned_of(wrap):
    with pytest.warns(RuntimeWarning, match=r"np.stack\(arrays\).*tuple") as caught:
        ArrayDataset(wrap([np.ones((3, 2))] * 5))
    assert len(caught) == 1
