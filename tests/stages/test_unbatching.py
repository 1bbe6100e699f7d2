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


X = np.arange(2)
EXAMPLES_WITH_LISTS = {
    "arrays": lambda i: [X + i, X - i],
    "an array and a name": lambda i: [X + i, f"n{i}"],
    "in a dict": lambda i: {"views": [X + i, X - i], "y": i},
    "records": lambda i: {"y": i, "things": [{"name": f"a{i}"}, {"name": f"b{i}"}]},
    "nested": lambda i: [[X + i, X], [X, X - i]],
    "numbers": lambda i: [i, -i],
    "names": lambda i: (i, [f"a{i}", f"b{i}"]),
}


@pytest.mark.parametrize("make", EXAMPLES_WITH_LISTS.values(), ids=EXAMPLES_WITH_LISTS)
def test_it_gives_back_examples_that_are_lists(make):
    examples = Pipeline(list(map(make, range(8))))
    batches = examples.batch(2)
    for undone in (
        batches.unbatch(),
        batches.map(lambda batch: batch).prefetch().cache().unbatch(),
        batches.stack(2).unbatch().unbatch(),
        batches.batch(2, collate_fn=list).unbatch().unbatch(),
        examples.batch(2, collate_fn=list).unbatch(),
    ):
        assert read(undone) == read(examples)


def test_the_rows_of_a_collated_field_are_rows():
    batches = Pipeline([[X, X + 2]] * 2).batch(2)
    assert read(batches.map(lambda batch: list(batch[1])).unbatch()) == [[2, 3]] * 2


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
def test_flat_map_over_a_mapping_gives_its_keys_as_a_plain_loop_does(workers):
    assert list(Pipeline([1, 2]).flat_map(lambda x: {"a": [x]}, workers=workers)) == ["a"] * 2
