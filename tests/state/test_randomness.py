import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

from prefetch import DataLoader, Pipeline
from prefetch._state import randomness
from tests.stages.support import draw, run_for


@pytest.mark.parametrize("index", [3, "name"])
def test_an_index_that_comes_again_gets_draws_of_its_own(index):
    def build(times, size=7):
        dataset = {"name": 3} if index == "name" else range(5)
        loader = DataLoader(dataset, size, sampler=[index] * times, transform=draw, collate_fn=list)
        return loader.flat_map(list)

    values = list(build(50))
    assert len(set(values)) == 50 and values == list(build(50, size=3))
    assert values[:1] == list(build(1))
    assert list(build(50).iterate(run_for(build(50), 20)[1])) == values[20:]


def test_draw_is_splitmix64():
    assert randomness.random_bits(0, 0) == 0xE220A8397B1DCDAF
    assert randomness._random_bits_of(7, np.arange(3, dtype=np.uint64)).tolist() == [
        randomness.random_bits(7, i) for i in range(3)
    ]


@pytest.mark.parametrize(
    ("n", "first"),
    [
        (5, [2, 3, 0, 4, 1]),
        (4096, [2818, 1238, 1917, 2895, 2459]),
        (4097, [1733, 990, 2127, 159, 3237]),
        (60000, [13077, 20034, 16739, 49700, 48158]),
        (1000000000, [348184932, 305117423, 215071036, 771758025, 351555641]),
        (1099511627776, [964685133264, 475439452078, 179641414413, 807715617780, 121949750975]),
    ],
)
def test_the_order_never_changes(n, first):
    """Saved states rest on these values."""
    assert next(DataLoader(range(n), 5, True, seed=3).iterate(epoch=2)).tolist() == first


@hypothesis.given(st.integers(1, 20_000) | st.sampled_from([4096, 4097, 8192]), st.integers(0, 99))
def test_it_is_a_permutation(n, key):
    assert (np.sort(randomness.permutation(key, n)(np.arange(n))) == np.arange(n)).all()


def orders(n, positions, count):
    keys = (randomness.make_key("order", 0, epoch) for epoch in range(count))
    return np.array([randomness.permutation(key, n)(np.array(positions)) for key in keys])


def test_every_order_of_five_is_equally_likely():
    _, counts = np.unique(orders(5, range(5), 12_000), axis=0, return_counts=True)
    assert len(counts) == 120 and stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("n", [4097, 3_000_000])
def test_large_orders_are_even_and_neighbours_are_independent(n):
    def is_even(a, b):
        return stats.chisquare(np.bincount(a * 8 + b, minlength=64)).pvalue > 0.001

    across_epochs = orders(n, [0, 1], 1500) * 8 // n
    assert is_even(*across_epochs.T)
    (one,) = orders(n, range(4000), 1)
    assert is_even(*(one * 8 // n).reshape(-1, 2).T)
    assert is_even(*(one % 8).reshape(-1, 2).T)
    assert is_even(one % 8, np.arange(4000) % 8)


def draw_integer(item, rng):
    return (*item, int(rng.integers(2**62)))


def test_no_two_positions_epochs_seeds_or_stages_share_draws():
    def chain(seed=0):
        return (
            Pipeline([()] * 5)
            .random_map(draw_integer, seed=seed)
            .random_map(draw_integer, seed=seed)
        )

    mixed = Pipeline.mix([chain(), chain()], stop="all").random_map(draw_integer)
    values = list(itertools.chain(*chain().repeat(2), *chain(seed=1), *mixed))
    assert len(set(values)) == len(values) == 60
    assert list(chain()) == list(chain())
