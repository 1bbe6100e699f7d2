"""A collator gets the real examples, once, and `pad_last` pads its result."""

import types

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import Collate, Concat, DataLoader, Hosts, Pad, Pipeline, unpad
from tests.support import plain, read


@hypothesis.given(
    st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=12),
    st.integers(1, 5),
    st.sampled_from([np.array, jnp.array, list]),
)
def test_the_real_rows_are_those_of_a_plain_loop(examples, size, kind):
    def collate(given):
        kept = sorted(x for x in given if x is not None)
        centred = np.array([x - np.mean(kept) for x in kept])
        return {"x": kind(kept), "centred": centred, "name": list(map(str, kept)), "n": len(kept)}

    calls = []
    groups = [examples[start : start + size] for start in range(0, len(examples), size)]
    padded = Pipeline(examples).batch(
        size, collate_fn=lambda given: calls.append(given) or collate(given), pad_last=True
    )
    for batch, group in zip(padded, groups, strict=True):
        mask = batch.pop("mask")
        assert len(batch["centred"]) == len(mask) == size
        assert plain(unpad(batch, mask)) == plain(collate(group))
    assert calls == groups


def test_a_list_of_fields_is_not_taken_for_the_examples():
    def collate(pairs):
        return [np.array(column) for column in zip(*pairs)]

    batches = DataLoader([(1, 2), (3, 4)], 3, collate_fn=collate, pad_last=True)
    assert read(batches) == [([[1, 3, 3], [2, 4, 4]], [1, 1, 0])]


def test_a_skipped_record_leaves_its_row_masked():
    def check(x, rng):
        return 10 // x

    loader = DataLoader(
        [1, 0, 2], 4, transform=check, collate_fn=np.array, pad_last=True, max_errors=1
    )
    assert read(loader) == [([10, 5, 5, 5], [1, 0, 1, 0])]


JOIN = Collate({"x": Concat([4])})
WITHOUT_ROWS = {
    "time-major": lambda rows: np.array(rows).T,
    "drops": lambda rows: np.array(rows[1:]),
    "a constant": lambda rows: {"x": np.array(rows), "scale": np.ones(3)},
    "an object": lambda rows: types.SimpleNamespace(x=np.array(rows)),
    "joined": lambda rows: JOIN([{"x": row[:1]} for row in rows]),
}


@pytest.mark.parametrize("collate_fn", WITHOUT_ROWS.values(), ids=WITHOUT_ROWS)
def test_any_other_result_is_an_error_on_a_full_batch_and_the_advice_works(collate_fn):
    examples = [[i, i] for i in range(5)]
    with pytest.raises(ValueError, match="collate_fn=list, pad_last=True") as caught:
        next(iter(DataLoader(examples, 4, collate_fn=collate_fn, pad_last=True)))
    advice = str(caught.value).split("and add ")[1][:-1]
    loader = DataLoader(examples, 4, collate_fn=list, pad_last=True)
    batches = eval("loader" + advice, {"loader": loader, "collate_fn": collate_fn})
    assert [mask.sum() for _, mask in batches] == [4, 1]


@pytest.mark.parametrize("collate_fn", [list, lambda examples: examples])
def test_padded_examples_may_be_changed_in_place_on_several_hosts(collate_fn):
    def popping(pair):
        return np.array([example.pop("x").sum() for example in pair[0]]), pair[1]

    found = []
    for host in range(3):
        examples = [{"x": np.ones(i + 1, int)} for i in range(7)]
        loader = DataLoader(
            examples,
            6,
            collate_fn=collate_fn,
            pad_last=True,
            hosts=Hosts(host, 3),
            transform=lambda example, rng: example,
        )
        batches = list(loader.map(popping))
        assert [len(x) for x, _ in batches] == [2, 2]
        found += [x for batch in batches for x in unpad(*batch)]
    assert sorted(found) == list(range(1, 8))


def test_bucket_pads_every_field_to_the_size_of_its_bucket():
    pairs = [{"a": [1] * a, "b": [1] * b, "c": [1]} for a in (2, 7) for b in (2, 7)]
    collate = Collate({"a": Pad([4, 8]), "b": Pad([4, 8]), "c": Pad([2, 16])})
    batches = Pipeline(pairs).bucket(
        lambda pair: max(map(len, pair.values())), [4, 8], 1, collate_fn=collate
    )
    assert {tuple(batch[key].shape[1] for key in "abc") for batch in batches} == {
        (4, 4, 2),
        (8, 8, 2),
    }
    assert collate(pairs[:1])["a"].shape == (1, 4)
