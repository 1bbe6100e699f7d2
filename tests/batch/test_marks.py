"""On a padding row, the masks, lengths and segment ids that the library made say "padding"."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import ArrayDataset, Collate, Concat, DataLoader, Pad, Pipeline, pad_and_mask
from prefetch._batch import marks
from tests.batch.support import ONES
from tests.support import plain, read

DOCUMENTS = [{"t": [1, 2, 3]}, {"t": [4, 5]}, {"t": [6, 7, 8]}]
PAD = Collate({"t": Pad([4], mask=True)})
PACKED = Pipeline(DOCUMENTS).pack(4)


def renamed(row):
    return {"t": row["t"], "ids": row["t_segment_ids"]}


def kept_by_a_generator():
    yield from list(PACKED.map(renamed))


def in_a_process(pipeline):
    return pytest.param(pipeline, marks=pytest.mark.subprocess)


@pytest.mark.parametrize(
    "rows",
    [
        PACKED.map(renamed),
        Pipeline(DOCUMENTS).chunk(3).map(renamed),
        PACKED.map(lambda row: {"t": row["t"][:-1], "ids": row["t_segment_ids"][:-1]}),
        PACKED.map(renamed).cache().repeat(2).skip(3),
        PACKED.map(renamed).batch(2).unbatch().shuffle(2),
        Pipeline(kept_by_a_generator).prefetch(),
        Pipeline(kept_by_a_generator, copy=True),
        in_a_process(PACKED.map(renamed, workers=1, processes=True)),
    ],
)
def test_segment_ids_are_zero_on_padding_rows_wherever_they_have_been(rows):
    for (batch,) in (
        rows.batch(5, pad_last=True),
        rows.batch(5).pad_and_mask(5, fill="edge"),
        rows.batch(5).pad_and_mask(5, fill=9),
        rows.batch(5, collate_fn=lambda x: Collate()(x), pad_last=True),
        rows.batch(5, collate_fn=list, pad_last=True).map(lambda pair: Collate()(pair[0])),
        DataLoader(list(rows), 5, pad_last=True, transform=lambda row, rng: row),
        DataLoader(ArrayDataset(Collate()(list(rows))), 5, pad_last=True),
    ):
        assert np.count_nonzero(batch["ids"]) == 8 and batch["t"][3:, 0].all()
        assert type(batch["ids"]) is np.ndarray


@pytest.mark.subprocess
def test_a_dataset_of_packed_rows_in_a_process():
    loader = DataLoader(list(PACKED), 2, num_workers=1, processes=True, pad_last=True)
    (stack,) = loader.stack(3)
    assert np.count_nonzero(stack["t_segment_ids"]) == 8


def test_the_users_own_arrays_are_data_whatever_their_names():
    def own(row):
        return {"t_mask": row["t_segment_ids"] > 0, "t_segment_ids": np.ones(4), "t_length": 3}

    (batch,) = PACKED.map(own).batch(4, pad_last=True)
    assert all(batch[key][3].any() for key in batch if key != "mask")


def test_the_mask_and_lengths_of_pad():
    batches = Pipeline(DOCUMENTS).batch(3, collate_fn=PAD)
    for (batch,) in (
        DataLoader(DOCUMENTS, 4, collate_fn=PAD, pad_last=True),
        batches.pad_and_mask(4, fill="edge"),
        batches.unbatch().batch(4, pad_last=True),
        batches.prefetch_to_device(sharding=jax.devices()[0]).pad_and_mask(4, fill="edge"),
    ):
        assert plain(batch["t_length"]) == plain(batch["t_mask"].sum(1)) == [3, 2, 3, 0]
        assert plain(batch["t"][3]) == [6, 7, 8, 0]


@pytest.mark.parametrize("mapped", [False, True])
def test_concat_joins_no_padding_row(mapped):
    loader = DataLoader(DOCUMENTS, 4, collate_fn=Collate({"t": Concat([9])}), pad_last=True)
    (stack,) = (loader.map(dict) if mapped else loader).stack(2)
    assert plain(stack["t_length"]) == [[3, 2, 3, 0], [0] * 4]
    assert plain(stack["t_segment_ids"]) == [[0, 0, 0, 1, 1, 2, 2, 2, 4], [4] * 9]


def test_a_padding_batch_repeats_the_data_and_none_of_the_masks():
    examples = [{"t": [1], "w": 0.5}]
    batches = Pipeline(examples).batch(1, pad_last=True, mask_key="w", collate_fn=PAD)
    (stack,) = batches.pad_and_mask(2).shard(1).stack(2)
    assert {key for key in stack if stack[key][1].any()} == {"t"}
    pairs = Pipeline([1]).batch(1, pad_last=True).pad_and_mask(1).stack(2)
    assert read(pairs) == [(([[1], [1]], [[1], [0]]), [[1], [0]])]


def padded(as_dict):
    return DataLoader([{"x": 7} if as_dict else 7] * 3, 1, pad_last=True)


MAPPED = {
    "renamed": padded(True).map(lambda b: {"x": b["x"], "w": b["mask"]}),
    "derived": padded(True).map(lambda b: {"w": 2 * b["mask"], "mask": jnp.asarray(b["mask"])}),
    "masked again": padded(True).map(lambda b: {"w": 2 * b["mask"]}).pad_and_mask(1),
    "swapped": padded(False).map(lambda pair: pair[::-1]),
    "nested": padded(True).map(lambda b: (ONES, ONES, b)),
    "zipped": Pipeline.zip([padded(False), [ONES] * 3]),
    "a generator's": Pipeline(lambda: ({"w": ONES, "mask": ONES} for _ in range(3))),
}


@pytest.mark.parametrize("batches", MAPPED.values(), ids=MAPPED)
def test_a_padding_batch_is_zeros_once_user_code_has_seen_the_mask(batches):
    (stack,) = batches.stack(4)
    assert all(x[:3].all() and not x[3].any() for x in jax.tree.leaves(stack))


def test_a_padding_batch_of_a_zip_or_a_mix_keeps_the_labels():
    pairs = DataLoader([(5, 6)], 1, pad_last=True)
    expected = (([[5]] * 3, [[6]] * 3), [[1], [1], [0]])
    assert read(Pipeline.mix([pairs, pairs], stop="all").stack(3)) == [expected]
    assert read(Pipeline.zip([pairs, pairs]).repeat(2).stack(3)) == [(expected, expected)]


def test_a_mask_that_was_dropped_is_an_error():
    labelled = DataLoader([(5, 1)], 1, pad_last=True).map(lambda batch: batch[0])
    for pipeline in labelled.stack(2), labelled.sync_hosts():
        with pytest.raises(ValueError, match="mask"):
            list(pipeline)


def test_the_callers_weights_get_no_mark_and_marks_end_with_their_arrays():
    weights = np.ones(2)
    known = set(marks._marks)
    batch = pad_and_mask({"w": weights}, 2, mask_key="w")
    assert marks.of(batch["w"]).is_row_mask and marks.of(weights) == marks.UNMARKED
    del batch
    assert set(marks._marks) <= known
