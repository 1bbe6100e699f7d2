import grain
import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from tests.integration.support import STREAMED, N, assert_all_arrive
from tests.stages.support import run_for
from tests.support import read


def test_the_gaps_of_a_filtered_grain_dataset_never_become_rows():
    names = grain.MapDataset.source(["a", "", "b"]).filter(bool)
    with pytest.raises(ValueError, match="index 1 is None.*to_iter_dataset"):
        list(DataLoader(names, 3))
    assert list(Pipeline(names).batch(3)) == [["a", "b"]]


def test_grain():
    dataset = grain.MapDataset.range(N).map(lambda i: {"x": np.array([i, -i]), "name": f"n{i}"})
    assert_all_arrive(Pipeline(dataset.to_iter_dataset().batch(8)))
    assert_all_arrive(DataLoader(dataset, 8))
    assert len(list(Pipeline(dataset.repeat()).take(50))) == 50


def test_the_shuffle_buffer_of_a_grain_dataset_is_exact():
    def build():
        examples = grain.MapDataset.range(STREAMED).to_iter_dataset(grain.ReadOptions(0, 0))
        shuffled = grain.experimental.WindowShuffleIterDataset(examples, window_size=50, seed=0)
        return Pipeline(shuffled, own_state=True)

    head, state = run_for(build(), 410)
    assert head + read(build().iterate(state)) == read(build())
