import itertools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from prefetch import ArrayDataset, DataLoader, to_device
from tests.integration.support import DEVICE, TABLE, assert_columns_keep_their_dtypes, only_batch
from tests.support import plain


def test_lists_of_integers_with_a_null_never_change_silently():
    with pytest.raises(ValueError, match="stay exact"):
        ArrayDataset({"id": pa.array([[2**24 + 1, None], [1, 2]])})
    (batch,) = DataLoader(ArrayDataset({"id": pa.array([[2**24 + 1, 0], [1, 2]])}), 2)
    assert batch["id"].tolist() == [[2**24 + 1, 0], [1, 2]]


def test_from_table():
    table = pa.table(TABLE)
    assert_columns_keep_their_dtypes(pa.concat_tables([table[:1], table[1:]]))
    assert_columns_keep_their_dtypes(pa.record_batch(TABLE))


def test_from_table_with_nested_and_encoded_columns():
    columns = {"kind": ["y", None], "point": [[1, 2], [3, 4]], "tokens": [[5], [6]]}
    table = pa.table(
        {
            "kind": pa.array(columns["kind"]).dictionary_encode(),
            "point": pa.array(columns["point"], pa.list_(pa.int8(), 2)),
            "tokens": columns["tokens"],
            "size": [{"w": 1, "unit": "m"}, {"w": 2, "unit": "cm"}],
        }
    )
    assert only_batch(table) == {**columns, "size": {"w": [1, 2], "unit": ["m", "cm"]}}
    with pytest.raises(ValueError, match="stay exact"):
        ArrayDataset.from_table(pa.table({"id": [2**24 + 1, None]}))


BIG = 2**53 + 1
NESTED = {
    "tokens": [[1, 2], [3, 4]],
    "boxes": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
    "words": [["a"], ["b", "c"]],
    "objects": [[{"id": BIG, "score": 0.5}], [{"id": 1, "score": 1.5}]],
    "meta": [{"id": BIG, "at": {"xy": [1, 2]}}, {"id": 2, "at": {"xy": [3, 4]}}],
    "count": [1, None],
    "flag": [True, None],
    "note": ["a", None],
}
LIBRARIES = {
    "arrow": lambda table: table,
    "chunks": lambda table: pa.concat_tables([table[:1], table[1:]]),
    "pandas": pa.Table.to_pandas,
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas of objects": lambda table: pd.DataFrame(table.to_pydict()),
    "nullable pandas": lambda table: table.to_pandas().convert_dtypes(),
    "polars": pl.from_arrow,
}


@pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
def test_a_table_gives_the_same_batch_from_every_library(convert):
    expected = {
        **NESTED,
        "objects": [{"id": [BIG, 1], "score": [0.5, 1.5]}],
        "meta": {"id": [BIG, 2], "at": {"xy": [[1, 2], [3, 4]]}},
        "count": [1.0, np.nan],
        "flag": [1.0, np.nan],
    }
    np.testing.assert_equal(only_batch(convert(pa.table(NESTED))), expected)


@pytest.mark.parametrize("convert", [pa.table, pl.from_arrow])
def test_nulls_within_nested_columns(convert):
    table = pa.table({"a": [{"id": BIG}, None, {"id": 3}], "b": [[BIG], None, []]})
    rows = ArrayDataset.from_table(convert(table))
    assert [plain(rows[i]) for i in range(3)] == table.to_pylist()
    for column in ([{"id": BIG}, {"id": None}], [{"id": [BIG]}, {"id": [None]}]):
        with pytest.raises(ValueError, match=r"\['c'\]\['id'\] has integers.*stay exact"):
            ArrayDataset.from_table(convert(pa.table({"c": column})))


@pytest.mark.parametrize("axes", list(itertools.permutations([1, 2, 3])))
def test_a_tensor_column_keeps_its_shape_and_permutation(axes):
    stored = np.arange(4 * 24, dtype=np.int16).reshape(4, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=[x - 1 for x in axes])
    flat = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    table = pa.table({"x": pa.ExtensionArray.from_storage(kind, flat)})[1:]
    for each in (table, LIBRARIES["pandas on arrow"](table), pl.from_arrow(table)):
        assert only_batch(each)["x"] == stored[1:].transpose(0, *axes).tolist()


@pytest.mark.parametrize("make", [pa.array, pd.Series, pl.Series])
def test_a_column_of_lists_in_a_batch_is_placed_or_refused(make):
    placed = to_device({"x": make([[1, 2], [3, 4]]), "s": make([["a"], []])}, sharding=DEVICE)
    assert isinstance(placed["x"], jax.Array) and plain(placed["x"]) == [[1, 2], [3, 4]]
    for values in ([[1], [2, 3]], [{"a": 1}, {"a": 2}]):
        batch = {"x": make(values), "y": np.ones(2)}
        with pytest.raises(TypeError, match=r"\['x'\] is a \w+, which cannot be placed.*pad"):
            to_device(batch, sharding=DEVICE)
        assert to_device(batch, sharding=DEVICE, on_host="x")["x"] is batch["x"]
