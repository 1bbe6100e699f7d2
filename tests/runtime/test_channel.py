import tracemalloc

import numpy as np
import pytest

from prefetch import Pipeline, prefetch_to_device, py_prefetch
from tests import support
from tests.support import DEVICES, Tracked


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("wrap", [py_prefetch, prefetch_to_device])
def test_an_idle_buffer_holds_exactly_its_size(wrap, size):
    source = Tracked(99, make=lambda i: np.full(DEVICES, i))
    with wrap(source, size).start() as stream:
        for taken in range(3):
            stream.peek()
            support.wait_until_full(stream)
            assert source.made == taken + size
            next(stream)


def test_a_huge_buffer_allocates_nothing_ahead():
    tracemalloc.start()
    assert sorted(Pipeline(range(3)).prefetch(10**15).shuffle(10**15)) == [0, 1, 2]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
