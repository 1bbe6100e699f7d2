import pyarrow as pa
import pytest

from prefetch import ArrayDataset, DataLoader
from tests.integration.support import TABLE, assert_columns_keep_their_dtypes, only_batch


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
