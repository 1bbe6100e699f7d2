import array
import random
from types import SimpleNamespace

import numpy as np
import pytest

from prefetch import ArrayDataset, DataLoader, Pipeline
from tests.saved_recipes import tensor
from tests.stages.support import run_for

UNREPEATABLE = {
    "list": lambda: Pipeline(lambda: random.sample(range(100), 100)),
    "generator": lambda: Pipeline(lambda: ({"x": np.random.rand(9)} for _ in range(100))),
    "objects": lambda: Pipeline(lambda: [SimpleNamespace(x=random.random()) for _ in range(100)]),
    "array.array": lambda: Pipeline(lambda: [array.array("d", [random.random()])] * 100),
    "paths": lambda: Pipeline(lambda: [f"/{i}/data.json" for i in random.sample(range(100), 100)]),
    "indexed": lambda: Pipeline(lambda: ArrayDataset(np.random.permutation(100))),
    "input": lambda: Pipeline([10**6]).flat_map(lambda n: random.sample(range(n), 100)),
    "built anew": lambda: Pipeline(random.sample([f"f{i}" for i in range(100)], 100)),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
@pytest.mark.parametrize("buffer_size", [0, 60])
def test_a_source_that_does_not_replay_the_same_fails_before_any_item(name, buffer_size):
    def build():
        source = UNREPEATABLE[name]()
        return source.shuffle(buffer_size) if buffer_size else source

    _, state = run_for(build(), 20)
    with pytest.raises(ValueError, match="(source|flat_map).*gives other items.*strict=False"):
        next(build().iterate(state))
    assert len(list(build().iterate(state, strict=False))) == 80


def test_strict_false_resumes_a_source_with_augmentation_of_its_own():
    pipeline = Pipeline(lambda: ((i, random.random()) for i in range(30))).shuffle(4)
    head, state = run_for(pipeline, 12)
    assert sorted(i for i, _ in head + list(pipeline.iterate(state, strict=False))) == [*range(30)]


def test_max_errors_does_not_skip_an_input_that_differs():
    pipeline = Pipeline([9, 9]).flat_map(lambda n: np.random.rand(n).tolist(), max_errors=5)
    with pytest.raises(ValueError, match="gives other items"):
        next(pipeline.iterate(run_for(pipeline, 3)[1]))


def test_tensorflows_tensors_are_looked_into():
    def build(order):
        return Pipeline(lambda: ({"i": tensor(i, i)} for i in order)).map(lambda _: 0)

    _, state = run_for(build(range(20)), 10)
    assert len(list(build(range(20)).iterate(state))) == 10
    with pytest.raises(ValueError, match="gives other items"):
        next(build(range(19, -1, -1)).iterate(state))


def test_a_filter_that_has_changed_before_a_stage_that_holds_items_fails():
    _, state = run_for(Pipeline(range(99)).filter(lambda x: x % 2).shuffle(9), 5)
    with pytest.raises(ValueError, match="shuffle.*they are others"):
        list(Pipeline(range(99)).filter(lambda x: x % 3).shuffle(9).iterate(state))


def test_a_zip_of_loaders_in_a_factory_fails_in_its_second_epoch():
    def build():
        a, b = DataLoader(range(40), 2, True, seed=0), DataLoader(range(40), 2, True, seed=1)
        return Pipeline(lambda: zip(a, b)).repeat()

    _, state = run_for(build(), 25)
    with pytest.raises(ValueError, match="other items.*per_epoch"):
        run_for(build(), 1, state)


def test_only_the_first_items_are_looked_into():
    class Counted(dict):
        looks = 0

        def __iter__(self):
            Counted.looks += 1
            return super().__iter__()

    assert len(list(Pipeline(lambda: (Counted(x=i) for i in range(500))))) == 500
    assert Counted.looks == 8


def test_items_that_cannot_be_compared_across_processes_are_let_through():
    def build(folder):
        return Pipeline(lambda: ((object(), {1, 2}, f"/{folder}/{i}.json") for i in range(20)))

    assert len(list(build("new").iterate(run_for(build("old"), 9)[1]))) == 11


def skipping_in_a_factory(has_changed):
    def read(x):
        if x == 20 and not has_changed:
            raise OSError
        return x

    return Pipeline(lambda: Pipeline(range(100)).map(read, max_errors=1))


def mixing_in_a_factory(has_changed):
    inputs = [Pipeline([0] * 99), Pipeline([0] * 99)]  # No fingerprint could tell them apart.
    return Pipeline(lambda: Pipeline.mix(inputs, [1, 3 if has_changed else 1]))


@pytest.mark.parametrize("build", [skipping_in_a_factory, mixing_in_a_factory])
@pytest.mark.parametrize("hold", [lambda p: p.prefetch(), lambda p: p.shuffle(30)])
def test_a_pipeline_from_a_factory_fails_if_it_replays_to_another_position(build, hold):
    head, state = run_for(hold(build(False)), 40)
    assert head + list(hold(build(False)).iterate(state)) == list(hold(build(False)))
    with pytest.raises(ValueError, match="Pass the pipeline itself"):
        list(hold(build(True)).iterate(state))


def test_texts_that_begin_alike_are_told_apart():
    def build(order):
        return Pipeline(lambda: (f"{'The prompt. ' * 99}{i}" for i in order))

    _, state = run_for(build([0, 1, 2]), 2)
    with pytest.raises(ValueError, match="other items"):
        list(build([1, 0, 2]).iterate(state))


def test_a_pipeline_that_per_epoch_returns_again_resumes_in_silence():
    def build():
        inner = Pipeline(range(20))
        return Pipeline.per_epoch(lambda _: inner).repeat(2)

    head, state = run_for(build(), 30)
    assert head + list(build().iterate(state)) == [*range(20)] * 2
