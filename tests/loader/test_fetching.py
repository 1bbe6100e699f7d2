import types

import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import ArrayDataset, Collate, DataLoader
from tests.loader.support import ids, kinds, workers
from tests.support import Boom, read


def test_transform_draws_depend_on_seed_epoch_and_index_alone():
    def draws(epoch=0, **options):
        loader = DataLoader(
            range(12), transform=lambda i, rng: (i, rng.random()), processes=False, **options
        )
        return {i: x for batch in read(loader.iterate(epoch=epoch)) for i, x in zip(*batch)}

    expected = draws()
    assert draws(batch_size=5, shuffle=True, num_workers=7) == expected
    assert draws(batch_size=2, sampler=np.arange(12)[::-1], num_workers=1) == expected
    assert len({*expected.values(), *draws(epoch=1).values(), *draws(seed=1).values()}) == 36


@kinds
@workers
@pytest.mark.parametrize("error", [Boom, IndexError, StopIteration])
def test_an_error_in_a_record_names_its_index(kind, workers, error):
    stream = iter(DataLoader(kind(9, {4, 5}, error), 3, num_workers=workers, processes=False))
    assert ids([next(stream)]) == [[0, 1, 2]]
    with pytest.raises(RuntimeError if error is StopIteration else error, match="index 4"):
        next(stream)


@pytest.mark.parametrize("options", [{}, {"pad_last": True}, {"drop_last": True}])
def test_a_gather_gives_what_collating_each_example_does(options, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(20, dtype=np.uint8).reshape(10, 2))
    names = list("abcdefghij")
    dataset = ArrayDataset(
        {
            "x": np.load(tmp_path / "x.npy", mmap_mode="r"),
            "more": (jnp.arange(10.0), np.arange(20)[::2], list(range(10)), None),
            "text": (names, np.array(names)),
        }
    )
    fast = list(DataLoader(dataset, 4, True, **options))
    assert read(fast) == read(DataLoader(dataset, 4, True, collate_fn=Collate(), **options))
    assert type(fast[0]["x"]) is np.ndarray and fast[0]["x"].dtype == np.uint8


def test_a_subclass_of_array_dataset_is_read_through_its_own_getitem():
    class Negated(ArrayDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert read(DataLoader(Negated(np.arange(3)), 3)) == [[0, -1, -2]]


def in_place(example, _):
    example["x"] += 1
    example["seen"] = True
    return example


@workers
@pytest.mark.parametrize("kind", ["arrays", "list"])
def test_a_transform_that_works_in_place_leaves_the_dataset_alone(kind, workers):
    x = np.zeros((4, 2))
    dataset = ArrayDataset({"x": x}) if kind == "arrays" else [{"x": row} for row in x]
    loader = DataLoader(dataset, 4, num_workers=workers, processes=False, transform=in_place)
    assert [batch["x"].max() for batch in loader.repeat(3)] == [1, 1, 1]
    assert not x.any() and list(dataset[0]) == ["x"]


def test_a_transform_is_not_given_a_copy_of_what_it_cannot_change():
    class Store:
        def __array__(self, dtype=None, copy=None):
            raise Boom

    owner = types.SimpleNamespace(everything=np.zeros(9))
    example = {
        "video": np.broadcast_to(0, 10**15),
        "store": Store(),
        "handle": types.SimpleNamespace(owner=owner),
    }
    (given,) = DataLoader([example], None, transform=lambda given, _: given)
    assert all(given[key] is example[key] for key in example)
