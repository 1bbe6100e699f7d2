import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from prefetch import ArrayDataset, Collate, ConcatDataset, DataLoader, Pipeline, Subset, to_device
from tests.integration.support import DEVICE, TABLE, X, assert_columns_keep_their_dtypes, only_batch
from tests.support import plain

WITH_NULLS = {
    "pyarrow": pa.array,
    "chunked": lambda values: pa.chunked_array([values]),
    "pandas": lambda values: pd.Series(values, dtype="Int64"),
    "dictionary": lambda values: pa.array(values).dictionary_encode(),
    "categorical": pd.Categorical,
    "table": lambda values: pa.table({"a": [0.5, 1.5], "b": values}),
}


@pytest.mark.parametrize("make", WITH_NULLS.values(), ids=WITH_NULLS)
def test_integers_with_a_null_never_change_silently(make):
    for call in (lambda batch: to_device(batch, sharding=DEVICE), ArrayDataset):
        with pytest.raises(ValueError, match=r"\['id'\] has integers.*float32.*nulls"):
            call({"id": make([2**24 + 1, None])})
    placed = to_device(make([1, None]), sharding=DEVICE)
    np.testing.assert_array_equal(placed.ravel()[1::2] if placed.ndim > 1 else placed, [1, np.nan])


def test_tables_that_lose_nothing_are_placed_in_silence():
    batch = [pa.array([2**24 + 1]), pa.array([1e30, None]), pd.DataFrame({"a": [1], "b": [1e30]})]
    assert plain(to_device(batch, sharding=DEVICE)[0]) == [2**24 + 1]
    with pytest.raises(ValueError, match="stay exact"):
        to_device(pd.DataFrame({"id": [2**24 + 1], "x": [0.5]}), sharding=DEVICE)


def test_a_table_that_indexes_by_column_is_refused():
    for table in (pd.DataFrame(X), pa.table({"a": X[:, 0]})):
        with pytest.raises(TypeError, match="columns, not its rows.*ArrayDataset.from_table"):
            DataLoader(table, 2)
    frame = pd.DataFrame({"a": X[:, 0]}).iloc[::-1]
    dataset = ArrayDataset({name: frame[name] for name in frame.columns})
    assert plain(next(iter(DataLoader(dataset, 2)))) == {"a": [18, 16]}


def test_from_table():
    assert_columns_keep_their_dtypes(pd.DataFrame(TABLE, index=[7, 3, 5]))


def test_from_table_with_pandas_own_dtypes():
    times = pd.to_datetime(["2024-01-01", "2024-01-02"], utc=True)
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["y", "x"]),
            "grade": pd.Categorical([30, 10]),
            "count": pd.array([1, 2], "Int32"),
            "note": ["a", None],
            "point": [[1, 2], [3, 4]],
            "time": times,
        }
    )
    assert only_batch(frame) == {
        "kind": ["y", "x"],
        "grade": [30, 10],
        "count": [1, 2],
        "note": ["a", None],
        "point": [[1, 2], [3, 4]],
        "time": list(times),
    }


def test_from_table_refuses_what_is_no_table_of_named_columns():
    with pytest.raises(ValueError, match="2 columns named 'a'"):
        ArrayDataset.from_table(pd.DataFrame(X, columns=["a", "a"]))
    with pytest.raises(TypeError, match="not dict.*ArrayDataset"):
        ArrayDataset.from_table(TABLE)


def test_a_frame_of_bools_and_floats_is_one_matrix():
    frame = pd.get_dummies(pd.DataFrame({"x": [0.5, 1.5], "kind": ["a", "b"]}))
    (batch,) = DataLoader(ArrayDataset(frame), 2)
    for matrix in (batch, to_device({"x": frame}, sharding=DEVICE)["x"]):
        assert matrix.dtype.kind == "f" and plain(matrix) == [[0.5, 1, 0], [1.5, 0, 1]]
    assert np.asarray(to_device(frame[["kind_a"]], sharding=DEVICE)).dtype == bool


def test_values_whose_labels_differ_are_not_joined_by_position():
    frame = pd.DataFrame(X, columns=["a", "b"])
    swapped = frame[["b", "a"]]
    for examples in ([frame, swapped], [frame.iloc[0], swapped.iloc[1]]):
        with pytest.raises(ValueError, match=r"\['a', 'b'\] in example 0.*\['b', 'a'\]"):
            Collate()(examples)
    with pytest.raises(ValueError, match=r"\['b', 'a'\] in part 1"):
        ConcatDataset([ArrayDataset(frame), Subset(ArrayDataset(swapped), [0])])
    with pytest.raises(ValueError, match="another order"):
        ArrayDataset({"x": frame, "y": frame["a"][::-1]})
    assert Collate()([frame["a"][:2], frame["a"][2:4]]).tolist() == [[0, 2], [4, 6]]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}], ids=["alone", "in a dict"])
def test_stack_refuses_batches_whose_columns_differ(wrap):
    table = pd.DataFrame({"a": [1], "b": [2]})
    with pytest.raises(ValueError, match=r"\['a', 'b'\] in batch 0 and .*\['b', 'a'\] in batch 1"):
        list(Pipeline([wrap(table), wrap(table[["b", "a"]])]).stack(2))


def test_unbatch_does_not_round_large_integers_beside_floats():
    with pytest.raises(ValueError, match="too large to stay exact"):
        list(Pipeline([pd.DataFrame({"id": [2**53 + 1], "x": [0.5]})]).unbatch())
