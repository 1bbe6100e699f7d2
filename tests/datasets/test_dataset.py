import datetime

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import ArrayDataset, Collate, DataLoader
from prefetch._datasets.dataset import gather
from tests import support
from tests.batch.support import Audio, Pair, clones


def test_changing_an_example_leaves_the_dataset_as_it_was():
    def spoil(example, rng):
        for array in example.values():
            array += 1
        return example

    objects = np.empty(4, object)
    objects[:] = [np.zeros(2) for _ in range(4)]
    columns = {"x": np.zeros((4, 2)), "objects": objects}
    dataset = ArrayDataset(columns)
    spoil(dataset[0], None)
    dataset[1:3]["x"][...] = 7
    for _ in range(2):
        assert support.read(DataLoader(dataset, 4, transform=spoil)) == [
            dict.fromkeys(columns, [[1, 1]] * 4)
        ]


@hypothesis.given(
    st.lists(st.integers(-6, 5), min_size=1, max_size=8),
    st.sampled_from([1, 2**10, 2**17]),
    st.sampled_from([1, 2]),
)
def test_a_gather_equals_collating_the_rows(indices, width, step):
    dataset = ArrayDataset(
        {"x": np.arange(6 * width * step).reshape(6, -1)[:, ::step], "s": list("abcdef")}
    )
    batch = gather(dataset, np.array(indices))
    expected = Collate()([dataset[index] for index in indices])
    assert np.array_equal(batch["x"], expected["x"]) and batch["s"] == expected["s"]
    with pytest.raises(IndexError):
        gather(ArrayDataset(dataset[:]["x"]), np.array([*indices, 6]))


@clones
def test_an_array_dataset_can_be_copied(clone):
    dataset = ArrayDataset(
        {"b": Pair(np.arange(3), None), "a": Audio(np.eye(3), 8), "s": list("xyz")}
    )
    assert support.read(DataLoader(clone(dataset), 2)) == support.read(DataLoader(dataset, 2))
    assert list(clone(dataset)[0]) == ["b", "a", "s"]


@pytest.mark.parametrize(
    "column",
    [
        np.array(["a", "bc", ""]),
        np.array([b"a", b"bc", b"d"]),
        np.array(["a", None, "c"], object),
        np.array(["2024-01-01", "1969-01-01", "2030-05-06"], "M8[ns]"),
        np.array([datetime.date(2024, 1, day) for day in (1, 2, 3)]),
        np.array([["a", "b"], ["c", "d"], ["e", "f"]]),
    ],
    ids=lambda column: str(column.dtype),
)
@pytest.mark.parametrize("indices", [[2, 0, 1, 0], [1]])
def test_strings_and_dates_are_gathered_as_they_are_collated(column, indices):
    dataset = ArrayDataset({"x": column})
    batch, expected = gather(dataset, np.array(indices)), Collate()([dataset[i] for i in indices])
    assert repr(batch) == repr(expected)  # Which tells NumPy's strings from Python's.


IMAGES = [np.ones((3, 2))] * 5


@pytest.mark.parametrize(
    "tree", [IMAGES, {"x": IMAGES, "y": np.arange(5)}, [list("abc"), IMAGES[0]], [{"x": IMAGES[0]}]]
)
def test_a_list_of_arrays_is_refused(tree):
    with pytest.raises(ValueError, match=r"np.stack\(arrays\).*tuple"):
        ArrayDataset(tree)


def test_the_ways_to_pass_several_arrays():
    assert len(ArrayDataset(np.stack(IMAGES))) == 5 and len(ArrayDataset(tuple(IMAGES))) == 3
    ragged = np.fromiter([np.ones(n) for n in range(3)], object)
    assert ArrayDataset({"x": ragged})[2]["x"].tolist() == [1, 1]
    assert ArrayDataset({"meta": [{"a": 1}, {"a": 2}]})[1] == {"meta": {"a": 2}}
