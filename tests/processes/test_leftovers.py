import gc

import pytest

from tests import light
from tests.light import Computed
from tests.processes.support import loader
from tests.support import read


@pytest.mark.subprocess
@pytest.mark.parametrize("cycle", [False, True])
def test_an_earlier_epochs_copy_is_freed_and_only_a_cycle_costs_a_collection(cycle):
    class Reader:
        def __init__(self):
            self.load = self.look if cycle else None

        def look(self):
            gc.set_threshold(0)  # No collection comes by itself.
            light.READERS.add(self)
            return len(light.READERS), gc.get_stats()[-1]["collections"]

    reader = Reader()
    batches = loader(Computed(1, lambda _: reader.look()), None, 1)
    alive, collections = zip(*read(batches.repeat(3)))
    assert alive == (1, 1, 1)
    assert collections[-1] - collections[0] == (2 if cycle else 0)
