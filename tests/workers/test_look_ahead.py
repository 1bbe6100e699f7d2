import numpy as np

from prefetch import Pipeline
from prefetch._workers.sizing import FIRST, MOST, Sizer
from tests import support


def test_large_results_limit_how_far_a_growing_pool_reads_ahead(monkeypatch):
    def make(i):
        made.append(i)
        return np.broadcast_to(np.uint8(0), 2**26)

    made = []
    monkeypatch.setattr(Sizer, "observe", lambda sizer, now: setattr(sizer, "size", MOST))
    with iter(Pipeline(range(10**6)).map(make, workers="auto")) as stream:
        next(stream)
        support.wait_until_resting()
    assert len(made) <= 1 + 8 * FIRST
