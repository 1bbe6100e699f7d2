import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from tests.batch.support import ONES
from tests.support import read


def test_every_mask_of_a_filler_is_zero():
    examples = [{"i": 1, "w": 0.5}]
    batches = Pipeline(examples).batch(1, pad_last=True, mask_key="w").pad_and_mask(2)
    assert read(batches.stack(2)) == [
        {"i": [[1, 0], [1, 0]], "w": [[0.5, 0], [0, 0]], "mask": [[1, 0], [0, 0]]}
    ]
    pairs = Pipeline([1]).batch(1, pad_last=True).pad_and_mask(1).stack(2)
    assert read(pairs) == [(([[1], [1]], [[1], [0]]), [[1], [0]])]


def padded(as_dict):
    return DataLoader([{"x": 7} if as_dict else 7] * 3, 1, pad_last=True)


# Each pipeline, and a function that gives the masks of its batch.
MOVED_MASKS = {
    "zip": (Pipeline.zip([padded(True)] * 2), lambda b: [b[0]["mask"], b[1]["mask"]]),
    "zip of pairs": (Pipeline.zip([padded(False)] * 3), lambda b: [each[1] for each in b]),
    "zip with no mask in one": (Pipeline.zip([padded(False), [ONES] * 3]), lambda b: [b[0][1]]),
    "zip merged": (Pipeline.zip([padded(True)] * 2).map(lambda b: b[0]), lambda b: [b["mask"]]),
    "zip made a pair": (
        Pipeline.zip([padded(False)] * 2).map(lambda b: ((b[0][0], b[1][1]), b[0][1])),
        lambda b: [b[1]],
    ),
    "features and labels": (padded(True).map(lambda b: (b, b["x"])), lambda b: [b[0]["mask"]]),
    "last of three": (padded(True).map(lambda b: (ONES, ONES, b)), lambda b: [b[2]["mask"]]),
    "mix": (Pipeline.mix([padded(False), padded(False).take(0)], stop="all"), lambda b: [b[1]]),
}


@pytest.mark.parametrize(("pipeline", "masks_of"), MOVED_MASKS.values(), ids=MOVED_MASKS)
def test_a_filler_has_no_live_mask_wherever_that_has_moved(pipeline, masks_of):
    (stack,) = pipeline.stack(4)
    for mask in masks_of(stack):
        assert mask.tolist() == [[1], [1], [1], [0]]


def test_a_mix_of_padded_pairs_keeps_the_labels_of_its_fillers():
    pairs = DataLoader([(5, 6)], 1, pad_last=True)
    stacks = Pipeline.mix([pairs, pairs], stop="all").stack(3)
    assert read(stacks) == [(([[5]] * 3, [[6]] * 3), [[1], [1], [0]])]


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_a_pair_whose_second_is_no_longer_a_mask_warns(kind):
    swapped = padded(False).map(lambda pair: (pair[1], kind(pair[0])))
    for pipeline in (swapped.stack(4), swapped.sync_hosts()):
        with pytest.warns(RuntimeWarning, match=r"batch\[1\] is taken for the mask"):
            list(pipeline)
