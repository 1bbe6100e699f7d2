import polars as pl
import pytest

from prefetch import ArrayDataset, Collate, DataLoader, Pipeline
from tests.integration.support import TABLE, assert_columns_keep_their_dtypes, only_batch


def test_from_table():
    assert_columns_keep_their_dtypes(pl.DataFrame(TABLE))


def test_from_table_with_nested_and_encoded_columns():
    columns = {"kind": ["y", None], "point": [[1, 2], [3, 4]]}
    table = pl.DataFrame(
        {**columns, "size": [{"w": 1, "h": 0.5}, {"w": 2, "h": 1.5}]},
        schema_overrides={"kind": pl.Categorical, "point": pl.Array(pl.Int8, 2)},
    )
    assert only_batch(table) == {**columns, "size": {"w": [1, 2], "h": [0.5, 1.5]}}


def test_a_column_of_lists_can_be_padded():
    dataset = ArrayDataset.from_table(pl.DataFrame({"tokens": [[1, 2], [3]]}))
    (batch,) = DataLoader(dataset, 2, collate_fn=Collate({"tokens": "pad"}))
    assert batch["tokens"].tolist() == [[1, 2], [3, 0]]


@pytest.mark.parametrize("column", [[2**24 + 1, None], [[2**24 + 1, None], [1, 2]]])
def test_integers_with_a_null_never_change_silently(column):
    with pytest.raises(ValueError, match=r"\['id'\] has integers.*stay exact"):
        ArrayDataset.from_table(pl.DataFrame({"id": column}))


def test_errors_about_tables_name_the_remedy():
    with pytest.raises(TypeError, match=r"collect\(\)"):
        ArrayDataset.from_table(pl.LazyFrame(TABLE))
    with pytest.raises(ValueError, match="from_table"):
        ArrayDataset(pl.DataFrame({"id": [2**24 + 1], "x": [0.5]}))


@pytest.mark.subprocess
def test_a_worker_process_has_one_thread():
    assert list(Pipeline([0]).map(lambda _: pl.thread_pool_size(), processes=True)) == [1]
