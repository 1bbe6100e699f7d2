"""`unbatch`: what a row is."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import Collate, Pipeline
from tests.support import read


def rows(batch):
    return read(Pipeline([batch]).unbatch())


def test_it_undoes_batch_and_stack():
    examples = [{"x": [i, -i], "more": {"name": str(i), "none": None}} for i in range(8)]
    assert read(Pipeline(examples).batch(3).unbatch()) == examples
    batches = Pipeline(examples).batch(2)
    assert read(batches.stack(2).unbatch()) == read(batches)


def test_lists_give_their_entries_and_scalars_go_to_every_row():
    encoded = collections.UserDict(ids=[[1, 2], []], source="web", weight=np.float32(2))
    assert rows(encoded) == [{"ids": ids, "source": "web", "weight": 2} for ids in ([1, 2], [])]
    assert rows([{"a": 1}, {"b": 2}]) == [{"a": 1}, {"b": 2}]
    assert rows((jnp.arange(2), ("a", "b"), range(2))) == [(0, "a", 0), (1, "b", 1)]
    assert rows({"x": [], "y": np.zeros((0, 3))}) == []


def test_what_has_no_one_number_of_rows_is_refused():
    with pytest.raises(ValueError, match=r"batch\['b'\] has 1 rows, but batch\['a'\] has 2"):
        rows({"a": [1, 2], "b": np.ones(1)})
    with pytest.raises(ValueError, match="no list or array"):
        rows("text")
    with pytest.raises(ValueError, match="joined by Concat"):
        rows(Collate({"x": "concat"})([{"x": [1]}, {"x": [2]}]))


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_flat_map_over_a_mapping_names_unbatch(workers):
    with pytest.warns(RuntimeWarning, match=r"items are its keys.*map\(fn\).unbatch\(\)") as caught:
        assert list(Pipeline([1, 2]).flat_map(lambda x: {"a": [x]}, workers=workers)) == ["a"] * 2
    assert len(caught) == 1
