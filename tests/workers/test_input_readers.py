import threading

import numpy as np
import pytest

from prefetch import Pipeline
from tests import support
from tests.stages.support import Files


def test_a_slow_input_does_not_stop_the_others_from_being_read(gate):
    files = Files(10**9)
    paths = Pipeline(range(9))
    stream = iter(paths.interleave(lambda i: files(i) if i else [gate.block()], 4, workers=2))
    reader = threading.Thread(target=stream.peek)
    reader.start()
    support.wait_until(lambda: files.reads == 5 * 128)  # Three of the cycle, and two ahead.
    gate.open()
    reader.join()
    stream.close()


def test_an_input_that_refills_an_array_ahead_of_its_reader_warns():
    def refilling(_):
        buffer = np.zeros(2)
        for buffer[:] in range(5):
            yield buffer

    with pytest.warns(RuntimeWarning, match="An input overwrote.*copy=True"):
        list(Pipeline([0]).flat_map(refilling, workers=1))
    copied = Pipeline([0]).interleave(lambda x: Pipeline(refilling(x), copy=True), workers="auto")
    assert [array[0] for array in list(copied)] == [0, 1, 2, 3, 4]
