import copy

import numpy as np
import pytest

from prefetch import DataLoader


def test_the_attributes_of_torchs_loader_can_be_read_and_assigned():
    loader = DataLoader(range(5), 2, shuffle=True, in_order=False, pin_memory_device="cuda")
    assert (loader.drop_last, loader.timeout, loader.prefetch_factor) == (False, 0, 2)
    assert loader.collate_fn([1, 2]).tolist() == [1, 2]
    running = iter(loader)
    loader.drop_last = True
    loader.batch_size = 4
    loader.num_workers = 2
    loader.collate_fn = tuple
    loader.seed = 1
    same = DataLoader(range(5), 4, True, collate_fn=tuple, drop_last=True, seed=1)
    assert list(loader) == list(same.iterate(epoch=1)) and len(loader) == 1
    assert (loader.batch_size, loader.num_workers, loader.collate_fn) == (4, 2, tuple)
    assert len(list(running)) == 3
    loader.shuffle = False
    assert list(loader) == [(0, 1, 2, 3)] and callable(loader.shuffle)
    with pytest.raises(ValueError, match="batch_size must"):
        loader.batch_size = 0
    chain = loader.prefetch()
    loader.batch_size = 3
    assert list(chain) == [(0, 1, 2, 3)] and list(loader) == [(0, 1, 2)]
    loader.batch_size = 4
    loader.dataset = "abcde"
    assert list(loader) == [tuple("abcd")]


def test_a_subclass_may_set_attributes_before_and_after_init():
    class Mine(DataLoader):
        def __init__(self):
            self.timeout = 7
            super().__init__(range(3), 2, collate_fn=self.collate_fn)
            self.transform = "mine"
            self.generator = np.random.default_rng()
            self.drop_last = True

        def collate_fn(self, examples):
            return sum(examples)

    for loader in (Mine(), copy.deepcopy(Mine())):
        assert (list(loader), loader.timeout, loader.transform) == ([1], 7, "mine")


def test_a_subclass_may_pass_up_a_wrapper_and_keep_the_collator_that_is_inside():
    class Wrapping(DataLoader):
        def __init__(self, collate_fn):
            super().__init__([1, 2], 2, collate_fn=lambda examples: self.collate_fn(examples) + 100)
            self.collate_fn = collate_fn

    loader = Wrapping(sum)
    assert list(loader) == [103]
    loader.collate_fn = max
    assert list(loader) == [2]


def test_assigning_weights_that_were_changed_in_place_takes_effect():
    weights = np.ones(4)
    loader = DataLoader(range(4), 200, weights=weights, num_samples=200)
    weights[3] = 0
    loader.weights = weights
    assert set(next(iter(loader)).tolist()) == {0, 1, 2}
