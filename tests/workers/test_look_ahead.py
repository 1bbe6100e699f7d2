import gc
import weakref

import numpy as np
import pytest

from prefetch import Pipeline
from prefetch._workers.sizing import FIRST, MOST, Sizer
from tests import support

LARGE = np.broadcast_to(np.uint8(0), 2**26)


class Slotted:
    __slots__ = ("array",)

    def __init__(self, array):
        self.array = array


HEAVY = {
    "result": (0, LARGE),
    "17th field": (0, {**dict.fromkeys(range(16), 0), "image": LARGE}),
    "500th field": (0, {**dict.fromkeys(range(499), 0), "image": LARGE}),
    "input": (LARGE, 0),
    "input with slots": (Slotted(LARGE), 0),
}


@pytest.mark.parametrize(("item", "result"), HEAVY.values(), ids=HEAVY)
def test_large_items_limit_how_far_a_growing_pool_reads_ahead(item, result, monkeypatch):
    def make(_):
        made.append(None)
        return result

    made = []
    monkeypatch.setattr(Sizer, "observe", lambda sizer, now: setattr(sizer, "size", MOST))
    with iter(Pipeline([item] * 10**4).map(make, workers="auto")) as stream:
        next(stream)
        support.wait_until_resting()
    assert len(made) <= 1 + 8 * FIRST


def test_an_input_is_not_kept_while_its_result_waits():
    def inputs():
        while True:
            array = np.zeros(1)
            made.append(weakref.ref(array))
            yield Slotted(array)

    def few_are_alive():
        gc.collect()  # Without the GIL, one that another thread drops waits for its maker.
        return len(made) > 12 and sum(each() is not None for each in made) < 5

    made = []
    with iter(Pipeline(inputs).map(lambda _: 0, workers=2)) as stream:
        next(stream)
        support.wait_until(few_are_alive)
