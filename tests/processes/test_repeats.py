import random

import numpy as np
import pytest

from tests import light
from tests.light import Computed
from tests.processes.support import flat, loader

pytestmark = pytest.mark.subprocess


def test_a_seed_from_worker_init_fn_changes_no_draw_and_is_reported_once():
    dataset = Computed(4, lambda _: np.random.rand())
    seeded = loader(dataset, worker_init_fn=lambda worker: np.random.seed(worker))
    with pytest.warns(RuntimeWarning, match=r"seeds np.random, which has no effect") as caught:
        draws = flat(seeded), flat(seeded)
    only_draws = loader(dataset, worker_init_fn=lambda _: (random.random(), np.random.rand()))
    assert len(caught) == 1 and draws == (flat(only_draws), flat(only_draws))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_copies_that_draw_from_the_same_state_are_reported_once(make, tmp_path):
    rng = make(0)
    batches = loader(Computed(4, lambda _: light.meet(tmp_path, 2) and rng.random()), 2)
    with pytest.warns(RuntimeWarning, match="index . and .* index . got the same") as caught:
        flat(batches.repeat(2))
    assert len(caught) == 1


def test_a_generator_that_is_seeded_for_each_record_or_never_used_is_not_reported():
    def record(i):
        rng.seed(i)
        return rng.random() + (unused is None)

    rng, unused = random.Random(), np.random.default_rng()
    assert len(set(flat(loader(Computed(8, record), 2, shuffle=True).repeat(2)))) == 8
