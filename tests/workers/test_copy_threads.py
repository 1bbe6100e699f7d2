import concurrent.futures

import numpy as np
import pytest

from prefetch._devices import staging
from tests.devices.support import MB, Stage


@pytest.mark.parametrize(
    ("megabytes", "cores", "expected"), [(7, 16, []), (13, 16, [3]), (13, 2, [2]), (13, 1, [])]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_copy_is_shared_by_size_and_cores(megabytes, cores, expected, order, monkeypatch):
    counts = []

    def run_parts(parts):
        counts.append(len(parts))
        with concurrent.futures.ThreadPoolExecutor(len(parts)) as threads:
            list(threads.map(lambda part: part(), parts))

    monkeypatch.setattr(staging, "usable_cores", lambda: cores)
    array = np.arange(megabytes * MB // 4, dtype=np.int32).reshape(1, 1024, -1).copy(order)
    placed = Stage(run_parts=run_parts).place(array)
    assert counts == expected and np.array_equal(placed, array)
