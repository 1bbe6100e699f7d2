import re

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import prefetch
from prefetch import Collate, Concat, Pad
from tests.batch.support import collate
from tests.support import plain


def test_pad():
    assert plain(collate(Pad([2, 4], fill=-1, mask=True), [1, 2, 3], (4,))) == {
        "x": [[1, 2, 3, -1], [4, -1, -1, -1]],
        "x_length": [3, 1],
        "x_mask": [[True, True, True, False], [True, False, False, False]],
    }
    cut = collate(Pad(2, truncate=True), [1, 2, 3], [4])
    assert plain(cut) == {"x": [[1, 2], [4, 0]], "x_length": [2, 1]}


def test_padding_on_several_axes():
    batch = collate("pad2d", np.ones((1, 3)), np.ones((2, 1)))
    assert plain(batch["x"]) == [[[1, 1, 1], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]]
    assert plain(batch["x_length"]) == [[1, 3], [2, 1]]
    images = np.ones((3, 4, 2)), np.ones((3, 1, 5))
    assert collate("padimage", *images)["x"].shape == (2, 3, 4, 5)
    batch = collate(Pad([4, 8], axes=(1, -1), mask=True), *images)
    assert batch["x"].shape == (2, 3, 4, 8) and (batch["x"][:, 0] == batch["x_mask"]).all()


def test_dotted_keys_and_keys_that_the_examples_lack():
    batch = Collate({"a.b": "concat", "absent": "pad"})([{"a": {"b": [1, 2]}}, {"a": {"b": [3]}}])
    assert plain(batch) == {"a": {"b": [1, 2, 3], "b_length": [2, 1]}}


@hypothesis.given(st.sampled_from([1, 2, 4]), st.booleans(), st.data())
def test_each_group_of_a_concat_holds_its_own_examples(groups, sized, data):
    values = data.draw(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=4, max_size=4))
    sizes = [4, 16] if sized or groups == 1 else None
    batch = prefetch.shard(collate(Concat(sizes, groups=groups, fill=99), *values), groups)
    assert sizes is None or batch["x"].shape[1] in sizes
    sums = np.zeros((groups, 4 // groups + 1))
    np.add.at(sums, (np.arange(groups)[:, None], batch["x_segment_ids"]), batch["x"])
    assert sums[:, :-1].ravel().tolist() == [sum(value) for value in values]
    assert batch["x_length"].ravel().tolist() == [len(value) for value in values]


def test_jax_takes_a_concat_and_drops_its_padding():
    batch = collate(Concat([8], fill=99), [1, 2], [], [3])
    total = jax.jit(lambda b: jax.ops.segment_sum(b["x"], b["x_segment_ids"], 3))
    assert plain(total(batch)) == [3, 0, 3]
    assert type(batch["x"].max()) is np.int64
    assert plain(prefetch.pad_and_mask(batch, 3)["mask"]) == [1, 1, 1]


def test_padding_on_the_left():
    assert plain(collate(Pad(3, fill=-1, mask=True, side="left"), [1, 2], [], [3, 4, 5])) == {
        "x": [[-1, 1, 2], [-1, -1, -1], [3, 4, 5]],
        "x_length": [2, 0, 3],
        "x_mask": [[False, True, True], [False] * 3, [True] * 3],
    }
    assert plain(collate(Pad(2, truncate=True, side="left"), [1, 2, 3], [4])["x"]) == [
        [1, 2],
        [0, 4],
    ]
    assert plain(collate(Pad(2, side="left"), [[1, 2]])["x"]) == [[[0, 0], [1, 2]]]
    grid = collate(Pad(3, axes=(0, 1), mask=True, side="left"), [[1, 2]])
    assert plain(grid["x"]) == [[[0, 0, 0], [0, 0, 0], [0, 1, 2]]]
    assert (grid["x_mask"] == (grid["x"] > 0)).all()
    with pytest.raises(ValueError, match="side must be 'right' or 'left'"):
        Pad(side="start")


@pytest.mark.parametrize("mode", [Pad([3]), Concat([6])])
def test_a_batch_of_empty_lists_is_like_the_others_or_an_error(mode):
    def layouts(*values):
        examples = prefetch.Pipeline([{"boxes": boxes} for boxes in values])
        batches = examples.batch(1, collate_fn=Collate({"boxes": mode}))
        return {(batch["boxes"].shape, batch["boxes"].dtype) for batch in batches}

    box = [[0.5] * 4]
    assert len(layouts(box, [], box)) == len(layouts([], [7, 8], [])) == 1
    with pytest.raises(ValueError, match=r"'boxes'.* int64.*float64") as caught:
        layouts([], box)
    assert len(layouts(eval(str(caught.value).split("give ")[1][:-1]), box)) == 1


@pytest.mark.parametrize(
    "values",
    [
        [[1], [1, 2]],
        [[], [[1, 2]]],
        [np.ones((1, 3)), np.ones((1, 4))],
        [np.ones((2, 3)), np.ones((2, 3)), [], np.ones((2, 4))],
        [np.ones((3, 2, 2)), np.ones((3, 4, 2)), np.ones((3, 2, 5))],
        [None, [1]],
        [[[1], [1, 2]]],
        [{"a": 1}, {"b": 1}],
        [{"a": 1}, 2],
    ],
)
def test_the_advice_for_examples_that_differ_works_when_pasted(values):
    examples = [{"outer": {"x": value}} for value in values]
    with pytest.raises(ValueError) as caught:
        Collate()(examples)
    advised = eval(re.search(r"Collate\(\{.*\}\)", str(caught.value))[0])
    assert len(advised(examples)["outer"]["x"]) == len(values)
