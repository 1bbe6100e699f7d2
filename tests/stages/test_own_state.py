import numpy as np
import pytest

from prefetch import Pipeline
from tests import support
from tests.stages.support import run_for
from tests.support import read


class Counter:
    """An iterator with a state, in the manner of grain's."""

    def __init__(self, extra=None):
        self.count = self.reads = self.states = 0
        self.extra = extra

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        self.reads += 1
        return self.count

    def get_state(self):
        self.states += 1
        return {"count": np.int64(self.count), "extra": self.extra}

    def set_state(self, state):
        self.count = state["count"]


def test_own_state_is_the_callers_position_and_is_taken_seldom():
    source = Counter()
    with iter(Pipeline(source, own_state=True).prefetch(1000)) as stream:
        read(stream, 5000)
        support.wait_until_full(stream)
        state = stream.state()
    assert source.states < 50
    source = Counter()
    assert next(Pipeline(source, own_state=True).iterate(state)) == 5001
    assert source.reads <= 256


def test_a_source_with_a_state_that_does_not_start_again_from_its_beginning_fails():
    source = Counter()
    pipeline = Pipeline(lambda: source, own_state=True).shuffle(3)
    with pytest.raises(ValueError, match="source.*gives other items"):
        next(pipeline.iterate(run_for(pipeline, 1)[1]))


class Restarting:
    """Like torchdata.nodes' Loader, it takes a state of its end for the start of an epoch."""

    def __init__(self, length):
        self.length, self.count, self.loaded = length, 0, 0

    def __iter__(self):
        start, self.loaded = self.loaded % self.length, 0
        for self.count in range(start + 1, self.length + 1):  # noqa: B020
            yield self.count

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.loaded = state


@pytest.mark.parametrize("length", [1, 2, 256, 257, 258, 513])
def test_a_state_at_the_last_item_does_not_repeat_the_epoch(length):
    def build():
        return Pipeline(Restarting(length), own_state=True)

    for position in (length - 1, length):
        head, state = run_for(build(), position)
        assert head + read(build().iterate(state)) == [*range(1, length + 1)]


@pytest.mark.parametrize(
    ("extra", "reason"),
    [(np.ones(2), r"\['extra'\] is of type ndarray"), ([{1: 2}], r"\[0\] has the key 1")],
)
def test_a_state_that_json_cannot_hold_is_refused_with_the_reason(extra, reason):
    stream = iter(Pipeline(Counter(extra), own_state=True))
    assert read(stream, 2) == [1, 2]
    with pytest.raises(ValueError, match=f"JSON cannot hold.*{reason}"):
        stream.state()
    with pytest.raises(TypeError, match="list has neither"):
        list(Pipeline([1], own_state=True))
