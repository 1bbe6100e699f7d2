import random

import numpy as np
import pytest

from prefetch import DataLoader, Pipeline, py_prefetch
from tests import support
from tests.stages.support import Reseeded
from tests.support import Tracked


def test_a_new_epoch_waits_for_a_dropped_pass_to_leave_its_sampler(gate):

    class Lazy(Reseeded):
        def __iter__(self):
            yield self.rng.randrange(99)
            gate.block()
            yield self.rng.randrange(99)

    loader = DataLoader(range(99), None, sampler=Lazy(), num_workers=1)
    dropped = loader.iterate(epoch=0).start()
    gate.wait_until_reached()
    del dropped
    stream = loader.iterate(epoch=1).start()
    support.wait_until(lambda: any(map(support.is_waiting_for_its_turn, support.our_threads())))
    gate.open()
    expected = random.Random(1)
    assert list(stream) == [expected.randrange(99), expected.randrange(99)]


def test_a_new_stream_waits_for_a_dropped_one_to_leave_the_generator(gate):
    generator = Tracked(4, make=lambda i: gate.block(i) if i == 1 else i)()
    first = py_prefetch(generator).start()
    gate.wait_until_reached()
    del first  # This returns though the thread is stuck.
    second = py_prefetch(generator, thread_name="second").start()
    (thread,) = [thread for thread in support.our_threads() if thread.name == "second"]
    support.wait_until(lambda: support.is_waiting_for_its_turn(thread))
    gate.open()
    assert list(second) == [0, 1, 2, 3]


def test_a_new_pass_waits_for_a_cancelled_one_to_leave_the_source(gate):
    class Rewinding:
        def __iter__(self):
            self.position = 0
            while self.position < 3:
                gate.block()
                self.position += 1
                yield self.position

    dataset = Rewinding()
    first = py_prefetch(dataset).start()
    gate.wait_until_reached()
    del first
    second = py_prefetch(dataset, thread_name="second").start()
    (thread,) = [thread for thread in support.our_threads() if thread.name == "second"]
    support.wait_until(lambda: support.is_waiting_for_its_turn(thread))
    gate.open()
    assert list(second) == [1, 2, 3]


def test_a_pass_that_is_stuck_for_good_does_not_block_the_next(gate, monkeypatch):
    monkeypatch.setattr("prefetch._runtime.sharing.OVERLAP_SECONDS", 0.01)
    passes = iter([gate.block, lambda: [1]])
    pipeline = Pipeline(lambda: next(passes)() or []).prefetch()
    first = iter(pipeline).start()
    gate.wait_until_reached()
    del first
    assert list(pipeline) == [1]


@pytest.mark.parametrize(
    "build",
    [
        lambda dataset: DataLoader(dataset, num_workers=1, processes=False),
        lambda dataset: DataLoader(dataset).prefetch(),
        lambda dataset: Pipeline(range(3)).map(dataset.__getitem__, workers=1),
        lambda dataset: Pipeline(range(3)).flat_map(lambda i: [dataset[i]], workers=1),
    ],
    ids=["worker", "buffer", "map", "flat_map"],
)
def test_a_new_pass_waits_for_a_dropped_one_to_leave_the_dataset(build, gate):
    class Seeking:
        stuck = False

        def __len__(self):
            return 3

        def __getitem__(self, i):
            self.offset = i
            if i == 1 and not self.stuck:
                self.stuck = True
                gate.block()
                self.offset += 100  # The read moves the file's position.
            return self.offset

    pipeline = build(Seeking())
    stream = iter(pipeline)
    next(stream)
    gate.wait_until_reached()
    del stream
    second = iter(pipeline).start()
    support.wait_until(lambda: any(map(support.is_waiting_for_its_turn, support.our_threads())))
    gate.open()
    assert np.ravel(list(second)).tolist() == [0, 1, 2]


def test_an_object_that_a_closed_stream_is_stuck_in_is_never_read_beside_it(gate, monkeypatch):
    class Stuck:
        def __iter__(self):
            yield gate.block()

    monkeypatch.setattr("prefetch._runtime.sharing.STUCK_SECONDS", 0.01)
    dataset = Stuck()
    first = py_prefetch(dataset).start()
    gate.wait_until_reached()
    del first
    with pytest.raises(RuntimeError, match="stuck in the same object"):
        next(py_prefetch(dataset))
