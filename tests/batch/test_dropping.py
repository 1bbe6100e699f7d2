import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from tests.batch.support import (
    CALLS,
    counted,
    examples_of,
    ids_of,
    mask_of,
    pad_last,
    popping,
    scaled,
)
from tests.support import plain


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("dropped", [{1}, {3}, {1, 2}, {1, 2, 3, 4}])
def test_a_collator_that_drops_examples(count, dropped):
    def collate(examples):
        ids = np.array([e["id"] for e in examples if e["id"] not in dropped], int)
        return {"x": np.repeat(ids[:, None], 4, axis=1)}

    batch = pad_last(collate, examples_of([1] * count), 4)
    assert batch["x"].shape == (4, 4)
    assert batch["x"][mask_of(batch), 0].tolist() == sorted(set(range(1, count + 1)) - dropped)


def test_a_drop_that_looks_like_a_time_axis_is_warned_of():
    def collate(examples):
        return np.array([np.arange(4) + each / 7 for each in examples if each != 2])

    with pytest.warns(RuntimeWarning, match=r"drops none.*pad_and_mask"):
        pad_last(collate, [1, 2, 3, 4], 4)
    ((x, mask),) = Pipeline([1, 2, 3, 4]).batch(4, collate_fn=collate).pad_and_mask(4)
    assert plain(x[mask > 0]) == plain(collate([1, 3, 4]))


def test_a_collator_that_drops_is_asked_for_its_axes_once_and_that_is_logged(caplog):
    def collate(examples):
        return {"x": scaled([example for example in examples if example["id"] % 5])}

    loader = DataLoader(examples_of([1] * 24), 8, pad_last=True, collate_fn=counted(collate))
    assert [batch["mask"].sum() for batch in loader] == [7, 6, 7]
    assert list(map(len, CALLS)) == [8, 1, 2, 8, 8]
    assert caplog.text.count("calls it again") == 1


def test_a_collator_that_drops_examples_and_pops_their_keys():
    def collate(examples):
        return popping([example for example in examples if example["id"] != 2])

    batch = pad_last(collate, examples_of([1] * 4), 4)
    assert batch["id"][mask_of(batch)].tolist() == [1, 3, 4] and batch["scale"].shape == (3,)


def test_a_batch_with_only_a_dummy_row_does_not_hide_later_drops():
    def collate(ids):
        return {"id": np.array([each for each in ids if each > 4] or [0])}

    batches = Pipeline([1, 2, 3, 4, 2, 3, 4, 5]).batch(4, pad_last=True, collate_fn=collate)
    assert [batch["id"][mask_of(batch)].tolist() for batch in batches] == [[], [5]]


def test_a_field_of_some_examples_is_not_a_drop():
    def collate(examples):
        ids = ids_of(examples)
        return {"id": ids, "first": ids[ids < 6], "none": ids[ids < 0]}

    batch = pad_last(collate, examples_of([1] * 8), 8)
    assert mask_of(batch).all() and (len(batch["first"]), len(batch["none"])) == (5, 0)


def test_a_drop_from_lists_whose_entries_are_as_long_as_the_batch():
    def collate(examples):
        return tuple(zip(*[(boxes, name) for boxes, name in examples if name != "b"]))

    examples = [(np.arange(16).reshape(4, 4) + 20 * i, name) for i, name in enumerate("abcd")]
    (_, names), mask = pad_last(collate, examples, 4)
    assert names == ("a", "c", "d", "d") and plain(mask) == [1, 1, 1, 0]
