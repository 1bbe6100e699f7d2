import numpy as np
import pytest
from scipy import sparse

from prefetch import ArrayDataset, ConcatDataset, DataLoader, Subset
from tests.integration.support import X
from tests.support import read


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.dok_matrix])
def test_the_rows_of_a_sparse_matrix_come_dense(kind):
    def batches(x, **options):
        dataset = ArrayDataset({"x": x, "y": np.arange(10)})
        both = ConcatDataset([dataset, Subset(dataset, [3, 3, -1])])
        return [read(DataLoader(each, 4, True, **options)) for each in (dataset, both)]

    assert batches(kind(X)) == batches(X) == batches(kind(X), transform=lambda x, _: x)
    assert ArrayDataset(kind(X))[-1].tolist() == [18, 19]
