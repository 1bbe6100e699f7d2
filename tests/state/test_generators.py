"""Seeds that are made many at once give NumPy's own draws."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prefetch
from prefetch._state import randomness
from prefetch._state.randomness import numbered_seeds, seed_of, seeds_of


def state(seed):
    return np.random.default_rng(seed).bit_generator.state


@given(st.lists(st.tuples(st.text(max_size=3), st.integers()), max_size=40))
def test_many_seeds_are_the_same_as_each_alone(keys):
    assert [state(seed) for seed in seeds_of(keys)] == [state(seed_of(key)) for key in keys]


@pytest.mark.parametrize("entropy", [0, 1, 2**32, 2**96 - 1, 2**128 - 1])
def test_an_integer_of_fewer_words_is_hashed_as_numpy_does(entropy, monkeypatch):
    monkeypatch.setattr(randomness, "hash_of", lambda key, size: entropy.to_bytes(size, "big"))
    assert state(seeds_of([()] * 8)[0]) == state(entropy)


def test_numbered_seeds_go_on_across_blocks():
    seeds = itertools.islice(numbered_seeds(("a",), 5), 1600)
    assert [state(seed) for seed in seeds] == [state(seed_of(("a", n))) for n in range(5, 1605)]


@pytest.mark.parametrize(
    "use",
    [
        lambda rng: [child.random() for _ in range(2) for child in rng.spawn(2)],
        lambda rng: rng.bit_generator.seed_seq.entropy,
        lambda rng: rng.bit_generator.seed_seq.generate_state(3).tolist(),
        lambda rng: np.random.Philox(rng.bit_generator.seed_seq).random_raw(),
        lambda rng: rng.bit_generator.jumped().random_raw(),
        lambda rng: (rng.spawn(1) and copy.deepcopy(rng)).spawn(1)[0].random(),
        lambda rng: pickle.loads(pickle.dumps(rng)).spawn(1)[0].random(),
    ],
)
def test_the_generator_does_all_that_an_ordinary_one_does(use):
    fast = randomness.generator(seeds_of([("a",)] * 8)[0])
    assert use(fast) == use(np.random.default_rng(seed_of(("a",))))


def draw(item, rng):
    return rng.integers(2**62)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_transform_draws_the_same_in_batches_of_any_size(workers):
    def drawn(size):
        loader = prefetch.DataLoader(
            range(100), size, True, num_workers=workers, processes=False, transform=draw
        )
        return np.concatenate(list(loader)).tolist()

    assert drawn(64) == drawn(1)
