import json
import tracemalloc

import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from tests import saved_recipes
from tests.runtime.support import SAVED, SAVED_2, loader, state_after


def lists_as_dicts(value):
    if isinstance(value, list):
        return {str(i): lists_as_dicts(entry) for i, entry in reversed(list(enumerate(value)))}
    return value


@pytest.mark.parametrize("saved", [SAVED["mix"][1], SAVED_2["mix"][1]], ids=["1", "2"])
def test_a_state_may_come_back_as_text_or_with_its_lists_as_dicts(saved):
    state = saved["state"]
    text = json.dumps(state)
    as_dicts = {key: lists_as_dicts(value) for key, value in state.items()}
    for form in (text, text.encode(), np.array(text), as_dicts):
        assert list(saved_recipes.RECIPES["mix"]().iterate(form)) == saved["rest"]


def test_a_usual_state_is_under_a_kilobyte():
    def corpus(seed):
        loader = DataLoader(range(10**9), None, True, seed=seed)
        return loader.random_map(lambda x, _: {"t": [1] * 9}).repeat()

    pipeline = Pipeline.mix([corpus(0), corpus(1)], [1, 2]).shuffle(1000).pack(64).batch(8).take(99)
    assert len(json.dumps(state_after(pipeline, 50))) < 1000


def test_a_damaged_or_newer_state_is_refused():
    state = state_after(loader(), 3)
    damaged = [{**state, key: value} for key in state for value in (None, 0.5, [4], object())]
    damaged += [{k: v for k, v in state.items() if k != key} for key in state]
    for bad in (*damaged, {}, [], json.dumps(state)[:-1], "[]"):
        with pytest.raises(ValueError, match="damaged|not a saved state"):
            loader().iterate(bad)
    with pytest.raises(ValueError, match="newer format version 4.*Upgrade"):
        loader().iterate({**state, "version": 4})
    as_numpy = {**state, "epoch": np.int64(0), "position": np.array([6])}
    assert loader().iterate(as_numpy).state() == state


def test_what_is_deep_or_huge_is_refused_by_name_and_in_little_memory():
    pipeline = Pipeline(range(3))
    state = iter(pipeline).state()
    deep = []
    for _ in range(100_000):
        deep = [deep]
    huge = np.zeros(10**8, np.uint8)
    tracemalloc.start()
    for bad in (deep, huge, "[" * 100_000, {**state, "position": deep}, {**state, "epoch": huge}):
        with pytest.raises(ValueError, match="damaged|not a saved state"):
            pipeline.iterate(bad)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**7
