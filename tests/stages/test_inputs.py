import numpy as np
import pytest

from prefetch import Pipeline
from tests import support


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": "auto"}])
def test_an_index_error_does_not_end_an_input_and_the_input_is_closed(options):
    closed = []

    class Shard:
        def __len__(self):
            return 9

        def __getitem__(self, i):
            return [0, 1, 2][i]

        def close(self):
            closed.append(self)

    got = []
    with pytest.raises(IndexError):
        got.extend(Pipeline([0]).flat_map(lambda _: Shard(), **options))
    support.assert_threads_end()
    assert got == [0, 1, 2] and len(closed) == 1


@pytest.mark.parametrize("workers", [0, "auto"])
def test_a_column_named_close_is_not_called(workers):
    prices = np.rec.fromarrays([[1, 2]], names="close")
    assert [x.close for x in Pipeline([0]).flat_map(lambda _: prices, workers=workers)] == [1, 2]
