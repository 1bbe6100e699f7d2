import pandas as pd
import pyarrow as pa
import pytest

from prefetch import ArrayDataset, DataLoader, to_device
from tests.integration.support import DEVICE, X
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
        with pytest.warns(RuntimeWarning, match="nulls"):
            call({"id": make([1, None])})


def test_tables_that_lose_nothing_are_placed_in_silence():
    batch = [pa.array([2**24 + 1]), pa.array([1e30, None]), pd.DataFrame({"a": [1], "b": [1e30]})]
    assert plain(to_device(batch, sharding=DEVICE)[0]) == [2**24 + 1]
    with pytest.raises(ValueError, match="stay exact"):
        to_device(pd.DataFrame({"id": [2**24 + 1], "x": [0.5]}), sharding=DEVICE)


def test_a_table_that_indexes_by_column_is_refused():
    for table in (pd.DataFrame(X), pa.table({"a": X[:, 0]})):
        with pytest.raises(TypeError, match="columns, not its rows.*ArrayDataset"):
            DataLoader(table, 2)
    frame = pd.DataFrame({"a": X[:, 0]}).iloc[::-1]
    dataset = ArrayDataset({name: frame[name] for name in frame.columns})
    assert plain(next(iter(DataLoader(dataset, 2)))) == {"a": [18, 16]}
