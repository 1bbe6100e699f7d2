import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

from prefetch import ArrayDataset, DataLoader, Hosts
from prefetch._loader.indices import Weights
from tests.loader.support import joined
from tests.stages.support import run_for
from tests.support import read


@hypothesis.given(
    st.lists(st.sampled_from([0, 0, 1, 3, 1e-9, 1e308]), min_size=1, max_size=70).filter(any),
    st.lists(st.floats(0, 1, exclude_max=True) | st.sampled_from([0.25, 0.5]), min_size=1),
)
def test_a_pick_is_the_inverse_of_the_cumulative_weights(weights, fractions):
    ends = np.cumsum(np.divide(weights, max(weights)))
    picked = Weights(weights).pick(np.array(fractions))
    assert picked.tolist() == np.searchsorted(ends / ends[-1], fractions, side="right").tolist()
    assert all(weights[i] for i in picked)


def test_weights_balance_classes():
    labels = np.repeat([0, 1, 2], [900, 90, 10])
    loader = DataLoader(labels, 500, weights=1 / np.bincount(labels)[labels], num_samples=6000)
    first, second = (np.concatenate(list(loader)) for _ in range(2))
    assert len(loader) == 12 and len(first) == 6000 and (first != second).any()
    assert stats.chisquare(np.bincount(first)).pvalue > 0.001


def test_global_batches_and_their_draws_are_the_same_on_any_number_of_hosts():
    def on(count):
        options = {
            "weights": [0, 5, 1],
            "num_samples": 50,
            "pad_last": True,
            "transform": lambda example, rng: {**example, "noise": rng.random()},
        }
        dataset = ArrayDataset({"i": np.arange(3)})
        return joined(
            [DataLoader(dataset, 12, hosts=Hosts(i, count), **options) for i in range(count)]
        )

    batches = on(1)
    assert batches == on(2) == on(3)
    assert len({noise for batch in batches for noise in batch["noise"]}) == 50


def test_a_state_notices_other_weights_but_not_their_scale():
    head, state = run_for(DataLoader(range(3), 2, weights=[1, 2, 3], num_samples=9), 2)
    scaled = DataLoader(range(3), 2, weights=[2, 4, 6], num_samples=9)
    assert head + read(scaled.iterate(state)) == read(scaled.iterate(epoch=0))
    with pytest.raises(ValueError, match="another pipeline.*weights="):
        DataLoader(range(3), 2, weights=[1, 3, 2], num_samples=9).iterate(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, r"weights\[1\] is -1"),
        ({"weights": [np.nan, 1]}, r"weights\[0\] is nan"),
        ({"weights": [1, np.inf]}, "finite"),
        ({"weights": [0, 0]}, "all 0"),
        ({"weights": [1, 1, 1]}, "3 weights for 2 examples"),
        ({"weights": [[1, 1]]}, "1-D"),
        ({"weights": "ab"}, "1-D"),
        ({"weights": [1, 1], "num_samples": 0}, "num_samples must"),
        ({"num_samples": 5}, "without weights"),
        ({"weights": [1, 1], "shuffle": True}, "shuffle and weights"),
    ],
)
def test_bad_weights_fail_at_the_call(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader([1, 2], **options)
