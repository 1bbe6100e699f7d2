import pyarrow as pa
import pytest

from prefetch import ArrayDataset, DataLoader


def test_lists_of_integers_with_a_null_never_change_silently():
    with pytest.raises(ValueError, match="stay exact"):
        ArrayDataset({"id": pa.array([[2**24 + 1, None], [1, 2]])})
    (batch,) = DataLoader(ArrayDataset({"id": pa.array([[2**24 + 1, 0], [1, 2]])}), 2)
    assert batch["id"].tolist() == [[2**24 + 1, 0], [1, 2]]
