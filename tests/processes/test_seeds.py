import random

import numpy as np
import pytest

from prefetch import Pipeline
from tests.light import Computed
from tests.processes.support import flat, loader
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
