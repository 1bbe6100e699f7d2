import random

import numpy as np
import pytest

from prefetch import Pipeline
from tests.light import Computed
from tests.processes.support import flat, loader, module_from
from tests.support import read, via_json


@pytest.mark.subprocess
def test_global_generators_are_seeded_for_each_record():
    def draws(workers, batch_size, **options):
        dataset = Computed(12, lambda i: (i, random.random(), np.random.rand()))
        return loader(dataset, batch_size, workers, **options)

    def by_index(batches):
        return {i: rest for batch in read(batches) for i, *rest in zip(*batch)}

    one = draws(0, 1)
    first, second = by_index(one), by_index(one)
    three = draws(3, 5, shuffle=True)
    assert by_index(three) == first
    stream = iter(three)
    next(stream)
    state = via_json(stream.state())
    rest = by_index(stream)
    assert rest.items() <= second.items() and by_index(three.iterate(state)) == rest
    other = by_index(draws(1, 1, seed=1))
    assert len({x for epoch in (first, second, other) for xs in epoch.values() for x in xs}) == 72


@pytest.mark.subprocess
def test_a_record_that_a_sampler_repeats_gets_new_draws():
    dataset = Computed(3, lambda i: random.random())
    assert len(set(flat(loader(dataset, 2, 1, sampler=[1, 1, np.int64(1), "a", "a"])))) == 5


@pytest.mark.subprocess
def test_a_maps_global_draws_are_new_each_epoch_and_exact_on_resume():
    def build(workers):
        source = Pipeline([0] * 6).shuffle(3)
        return source.map(lambda _: random.random(), workers=workers, processes=True).repeat(2)

    stream = iter(build(1))
    head = read(stream, 4)
    state = via_json(stream.state())
    rest = read(stream)
    assert len({*head, *rest}) == 12 and read(build(2).iterate(state)) == rest


RNGS = {
    "PCG64": np.random.default_rng,
    "MT19937": lambda seed: np.random.Generator(np.random.MT19937(seed)),
    "Philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "RandomState": np.random.RandomState,
    "Random": random.Random,
}


@pytest.mark.subprocess
def test_owned_rngs_are_new_for_each_record_but_the_first_of_a_copy_and_twins_stay_equal():
    rngs = [[make(seed) for seed in (0, 0, 1)] for make in RNGS.values()]
    dataset = Computed(16, lambda _: np.array([[rng.random() for rng in row] for row in rngs]))
    one, two = (np.concatenate(list(loader(dataset, 4, n).repeat(2))) for n in (1, 2))
    assert np.array_equal(two[..., 0], two[..., 1])
    firsts = [0, 4, 16, 20]
    assert np.array_equal(np.delete(one, firsts, 0), np.delete(two, firsts, 0))
    assert len(set(two[..., 1:].ravel())) == (32 - 3) * len(RNGS) * 2


@pytest.mark.subprocess
def test_a_bare_bit_generator_a_spawned_rng_and_a_cached_normal_do_not_repeat():
    bits, parent = np.random.PCG64(0), np.random.default_rng(1)
    legacy = np.random.RandomState(np.random.PCG64(2))

    def numbers(_):
        child = parent.spawn(1)[0]
        return np.array([np.random.Generator(bits).random(), child.random(), legacy.normal()])

    rows = np.concatenate(list(loader(Computed(8, numbers), 2).repeat(2)))
    assert [len(set(column)) for column in rows.T] == [16 - 3] * 3


@pytest.mark.subprocess
@pytest.mark.parametrize("where", ["module", "behind a lock", "unpickling"])
def test_an_rng_of_the_module_or_from_unpickling_is_reseeded(where, tmp_path, monkeypatch):
    source = f"""
        import threading, numpy as np
        rng = np.random.default_rng(0)
        locked = [threading.Lock(), np.random.default_rng(0)]

        class Draw:
            def __setstate__(self, state):
                self.rng = np.random.default_rng(0)

            def __call__(self, _):
                rngs = {{"module": rng, "behind a lock": locked[1], "unpickling": self.rng}}
                return rngs[{where!r}].random()
    """
    draw = module_from(source, tmp_path, monkeypatch).Draw()
    draw.has_state = True
    assert len(set(flat(loader(Computed(8, draw), 2).repeat(2)))) == 16 - 3


@pytest.mark.subprocess
@pytest.mark.parametrize("persistent", [False, True])
def test_a_shuffle_that_is_made_on_first_use_is_the_same_in_every_worker(persistent):
    class Shuffled(Computed):
        epoch, order = 0, None

        def set_epoch(self, epoch):
            self.epoch, self.order = epoch, None
            self.fn.seed(epoch)

        def __getitem__(self, i):
            if self.order is None:
                self.order = self.fn.permutation(len(self))
            return self.order[i]

    batches = loader(Shuffled(12, np.random.RandomState(0)), 2, persistent_workers=persistent)
    expected = [i for epoch in range(3) for i in np.random.RandomState(epoch).permutation(12)]
    assert flat(batches.repeat(3)) == expected


@pytest.mark.subprocess
def test_a_seed_keeps_the_numbers_of_the_global_rngs():
    dataset = Computed(2, lambda _: (random.randrange(1000), np.random.randint(1000)))
    assert read(loader(dataset, 2, 1, seed=5)) == [([722, 920], [368, 527])]
