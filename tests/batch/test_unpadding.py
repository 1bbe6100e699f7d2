import jax
import numpy as np
import pytest

import prefetch
from prefetch import Collate, Concat, DataLoader, Pipeline, unpad
from tests.support import plain


@pytest.mark.parametrize(
    "names",
    [
        list("abc"),
        tuple("abc"),
        np.array(list("abc")),
        [{"n": n} for n in "abc"],
        [[n] for n in "abc"],
        [{}, {}, {}],
    ],
)
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("devices", [None, 1])
def test_unpad_drops_the_same_rows_from_a_host_field(names, size, devices):
    batch = prefetch.pad_and_mask({"y": np.arange(3), "name": names, "pair": [1.0, 2.0, 3.0]}, size)
    batch["mask"][1] = 0
    if devices:
        batch = prefetch.shard(batch, devices)
    real = unpad(batch, batch["mask"])
    assert real["y"].tolist() == [0, 2] and list(real["name"]) == [names[0], names[2]]
    assert type(real["name"]) is type(names)


@pytest.mark.parametrize("size", [3, 4])
def test_unpad_looks_into_a_list_of_records(size):
    examples = [{"y": 0, "things": [{"name": "a0"}, {"name": "b0"}]}]
    (batch,) = DataLoader(examples, size, pad_last=True)
    assert unpad(batch, batch["mask"])["things"] == [{"name": ["a0"]}, {"name": ["b0"]}]


def test_a_list_of_records_is_examples_unless_collation_made_it():
    records = [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]
    mask = np.array([0, 1])
    assert unpad({"y": np.arange(2), "meta": records}, mask)["meta"] == [records[1]]
    batch = Collate()([{"y": 0, "meta": [{"tag": a}, {"tag": b}]} for a, b in ("ab", "cd")])
    assert unpad(batch, mask)["meta"] == [{"tag": ["c"]}, {"tag": ["d"]}]


def test_a_joined_field_that_only_happens_to_fit_the_mask_is_an_error():
    collate = Collate({"x": Concat([4])})
    loader = DataLoader([{"x": [1, 2, 3]}, {"x": []}], 4, pad_last=True, collate_fn=collate)
    for (batch,) in loader, loader.shard(1), loader.prefetch_to_device(sharding=jax.devices()[0]):
        with pytest.raises(ValueError, match="joined by Concat"):
            unpad(batch["x"], batch["mask"])
        assert unpad(batch["x"], batch["x_segment_ids"] < 4).tolist() == [1, 2, 3]


def test_a_list_that_does_not_match_the_mask_is_an_error():
    outputs = {"y": np.arange(3), "real": ["a", "c"], "sums": (1, 2, 3)}
    mask = np.array([1, 0, 1])
    assert plain(unpad(outputs, mask)) == {**outputs, "y": [0, 2]}
    with pytest.raises(ValueError, match=r"\['names'\] has 5 entries.*gather_rows"):
        unpad({**outputs, "names": list("vwxyz")}, mask)


def test_the_host_fields_of_a_stack_are_unpadded():
    batches = Pipeline([{"y": i, "name": f"n{i}"} for i in range(3)]).batch(2).pad_and_mask(2)
    (stack,) = batches.map(lambda batch: {**batch, "source": "web"}).stack(3)
    real = unpad(stack, stack["mask"])
    assert (plain(real["y"]), real["name"]) == ([0, 1, 2], ["n0", "n1", "n2"])
    assert real["source"] == ["web"] * 3


def test_a_mask_with_masked_entries_raises():
    mask = np.ma.array([1, 1], mask=[0, 1])
    with pytest.raises(ValueError, match="filled"):
        prefetch.unpad(np.arange(2), mask)
    assert prefetch.unpad(np.arange(2), mask.filled(0)).tolist() == [0]
