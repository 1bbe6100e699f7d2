from unittest import mock

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import ArrayDataset, Collate, ConcatDataset, DataLoader, Pipeline, Subset
from tests.batch.support import clones
from tests.light import Computed
from tests.loader.support import Bulk
from tests.support import plain, read, via_json


def part(start, stop):
    ids = np.arange(start, stop)
    return ArrayDataset({"i": ids, "x": np.outer(ids, [1, 2, 3]), "name": [f"n{i}" for i in ids]})


def only_gathers():
    return mock.patch.object(ArrayDataset, "__getitem__", side_effect=AssertionError)


@st.composite
def nested(draw, depth=3):
    """A dataset, and the ids of its examples."""
    kind = draw(st.sampled_from(["subset", "concat", "arrays"] if depth else ["arrays"]))
    if kind == "arrays":
        start, length = draw(st.integers(0, 99)), draw(st.integers(1, 6))
        return part(start, start + length), list(range(start, start + length))
    if kind == "concat":
        parts = draw(st.lists(nested(depth - 1), min_size=1, max_size=3))
        return ConcatDataset([each for each, _ in parts]), [i for _, ids in parts for i in ids]
    dataset, ids = draw(nested(depth - 1))
    ranges = st.slices(len(ids)).map(range(len(ids)).__getitem__)
    ranges |= st.slices(2 * len(ids)).map(range(-len(ids), len(ids)).__getitem__)
    lists = st.lists(st.integers(-len(ids), len(ids) - 1), max_size=6) if ids else st.just([])
    indices = draw(ranges | lists)
    subset, chosen = Subset(dataset, indices), [ids[i] for i in indices]
    if draw(st.booleans()):
        return ConcatDataset([subset, dataset]), chosen + ids
    return subset, chosen


@hypothesis.settings(max_examples=200)
@hypothesis.given(nested(), st.booleans())
def test_any_nesting_is_gathered_and_gives_what_a_list_of_its_examples_does(made, pad_last):
    dataset, ids = made
    examples = list(Pipeline(dataset))
    assert [example["i"] for example in examples] == ids and len(dataset) == len(ids)
    with only_gathers():
        batches = read(DataLoader(dataset, 4, True, pad_last=pad_last))
    assert batches == read(DataLoader(examples, 4, True, pad_last=pad_last))


def on_disk(array, folder):
    np.save(path := folder / f"{len(list(folder.iterdir()))}.npy", array)
    return np.load(path, mmap_mode="r")


LAYOUTS = {
    "dense": lambda x, _: x.copy(),
    "views of one array": lambda x, _: x,
    "every other row": lambda x, _: x.repeat(2, axis=0)[::2],
    "reversed": lambda x, _: x[::-1].copy()[::-1],
    "by column": lambda x, _: np.asfortranarray(x),
    "bfloat16": lambda x, _: x.astype(jax.numpy.bfloat16),
    "other byte order": lambda x, _: x.astype(">i4"),
    "mapped": on_disk,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("rows", "width"), [(9, 0), (9, 1), (9, 3), (300, 1001), (40, 2**13)])
def test_joined_arrays_of_any_layout_and_size(layout, rows, width, tmp_path):
    whole = np.random.default_rng(0).integers(0, 200, (rows, width), np.int32)
    parts = [layout(each, tmp_path) for each in np.split(whole, [1, 5])]
    with only_gathers():
        (batch,) = DataLoader(ConcatDataset(map(ArrayDataset, parts)), rows, True)
    (expected,) = DataLoader(ArrayDataset(whole), rows, True)
    assert batch.dtype == parts[0].dtype and np.array_equal(batch.astype(int), expected)
    assert batch.flags.writeable and not any(np.shares_memory(batch, each) for each in parts)


@pytest.mark.parametrize(
    "columns",
    [
        [np.array(["a", "b"]), np.array(["c"])],
        [np.array(["a", "b"]), np.array(["longer"]), ["d", "e"]],
        [np.array([1, 2], "M8[D]"), np.array([3], "M8[D]")],
        [np.array([1, 2], np.uint8), np.array([300.5], np.float32)],
        [np.array([1, 2], object), np.array([3], object)],
    ],
)
def test_parts_of_any_dtypes_give_what_collating_would(columns):
    parts = [ArrayDataset({"x": column, "none": None}) for column in columns]
    examples = [each[i] for each in parts for i in range(len(each))]
    assert read(DataLoader(ConcatDataset(parts), 9)) == read(DataLoader(examples, 9))


def test_parts_whose_fields_are_in_another_order_are_matched_by_name():
    parts = [ArrayDataset({"a": [1], "b": [2]}), ArrayDataset({"b": [4], "a": [3]})]
    assert read(DataLoader(ConcatDataset(parts), 2)) == [{"a": [1, 3], "b": [2, 4]}]


def test_a_getitem_of_a_subclass_is_never_bypassed():
    class Negated(Subset):
        def __getitem__(self, index):
            return {"i": -super().__getitem__(index)["i"]}

    for inner in (part(0, 4), Bulk(4)):
        for dataset in (Negated(inner, [3, 1]), ConcatDataset([Negated(inner, [3, 1])])):
            assert read(DataLoader(dataset, 2)) == [{"i": [-3, -1]}]


def test_a_subset_reads_in_bulk_where_its_dataset_does():
    bulk = Bulk(9)
    assert read(DataLoader(Subset(Subset(bulk, range(4, 9)), [2, 0]), 2)) == [{"i": [6, 4]}]
    assert (bulk.bulk_reads, bulk.reads) == (1, [6, 4])


def split_of_a_join():
    return Subset(ConcatDataset([part(0, 7), Subset(part(7, 20), range(1, 13, 2))]), range(1, 12))


@clones
def test_it_can_be_copied(clone):
    assert read(DataLoader(clone(split_of_a_join()), 4)) == read(DataLoader(split_of_a_join(), 4))


WORKERS = [
    {},
    {"num_workers": 2},
    pytest.param({"num_workers": 2, "processes": True}, marks=pytest.mark.subprocess),
]


@pytest.mark.parametrize("options", WORKERS)
def test_workers_and_a_resume_change_nothing(options):
    expected = read(DataLoader(list(Pipeline(split_of_a_join())), 3, True).repeat(2))
    batches = DataLoader(split_of_a_join(), 3, True, **options).repeat(2)
    with iter(batches) as stream:
        first = read(stream, 5)
        state = via_json(stream.state())
    assert first + read(batches.iterate(state)) == expected


def test_a_join_is_stacked_straight_for_the_devices(stand_in):
    whole = np.arange(2**19, dtype=np.int32).reshape(32, -1)
    for width in (2**14, 2**11):
        dataset = ConcatDataset([ArrayDataset(x[:, :width].copy()) for x in np.split(whole, [5])])
        placed = DataLoader(dataset, 16).stack(2).shard(axis=1).prefetch_to_device()
        (stack,) = map(np.asarray, placed)
        assert np.array_equal(stack.swapaxes(0, 1).reshape(32, -1), whole[:, :width])


def with_epoch(attribute):
    class Seasonal(Computed):
        def set_epoch(self, epoch):
            setattr(self, attribute, epoch)

        def __getitem__(self, i):
            return 10 * getattr(self, attribute, 0) + i

    return Seasonal(3, None)


@pytest.mark.parametrize("attribute", ["epoch", "hidden"])
@pytest.mark.parametrize("options", WORKERS)
def test_set_epoch_is_passed_on_by_repeat_and_on_resume(attribute, options):
    def build():
        dataset = ConcatDataset([Subset(with_epoch(attribute), [2, 0]), [7]])
        return DataLoader(dataset, 3, persistent_workers=bool(options), **options).repeat(3)

    with iter(build()) as stream:
        assert read(stream, 2) == [[2, 0, 7], [12, 10, 7]]
        state = via_json(stream.state())
    assert read(build().iterate(state)) == [[22, 20, 7]]


@pytest.mark.parametrize("on_the_part", [False, True])
def test_the_programs_own_epoch_is_kept(on_the_part):
    inner = with_epoch("epoch")
    dataset = Subset(inner, [1])
    loader = DataLoader(dataset, 1)
    (inner if on_the_part else dataset).set_epoch(5)
    assert read(loader.repeat(2)) == [[51], [51]]


def test_a_plain_loop_calls_no_set_epoch_and_a_pipeline_passes_it_on():
    inner = with_epoch("hidden")
    loader = DataLoader(Subset(inner, [1]), 1)
    assert read(loader) + read(loader) == [[1], [1]] and not hasattr(inner, "hidden")
    assert list(Pipeline(ConcatDataset([with_epoch("epoch")])).repeat(2)) == [0, 1, 2, 10, 11, 12]


def test_indexing():
    subset = Subset(part(0, 9), np.array([8, 2, 4], np.uint8))
    assert subset[-1]["i"] == 4 and plain(subset[1:]["i"]) == [2, 4]
    assert ConcatDataset([[1], [], [2, 3]])[-2] == 2
    with pytest.raises(IndexError, match="3 examples"):
        ConcatDataset([[1], [2, 3]])[3]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Subset([1, 2], [2]), IndexError, "there are 2 rows"),
        (lambda: Subset([1, 2], range(10**12)), IndexError, "there are 2 rows"),
        (lambda: Subset([1, 2], [True, False]), TypeError, "flatnonzero"),
        (lambda: Subset([1, 2], [0.5]), TypeError, "list of integers"),
        (lambda: Subset(iter([1]), [0]), TypeError, "cannot be indexed"),
        (lambda: ConcatDataset([]), ValueError, "one or more"),
        (lambda: ConcatDataset(part(0, 2)), TypeError, "list of datasets"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_part_that_changes_its_length_is_an_error():
    subset = Subset(part(0, 4), [0, 1])
    loader = DataLoader(ConcatDataset([subset, part(4, 6)]), 2)
    subset.indices = range(3)
    with pytest.raises(ValueError, match="changed its length"):
        list(loader)


def test_subsets_by_range_take_no_memory_for_each_example():
    n = 10**15
    data = ArrayDataset(np.broadcast_to(np.uint8(7), n))
    joined = ConcatDataset([Subset(data, range(n)[::-2]), data, Subset(data, [5])])
    assert read(DataLoader(Subset(joined, range(-n // 2, n // 2)), 2, True).take(1)) == [[7, 7]]


def test_a_part_that_many_subsets_share_is_visited_once():
    dataset = ConcatDataset([part(0, 1), part(1, 2)])
    for _ in range(60):  # It has 2**60 paths to each part.
        dataset = ConcatDataset([Subset(dataset, range(1)), Subset(dataset, range(1, 2))])
    assert [batch["i"] for batch in read(DataLoader(dataset, 2).repeat(2))] == [[0, 1]] * 2


def test_lengths_in_joined_datasets_are_zero_on_padding_rows():
    collate = Collate({"x": "pad"})
    parts = [ArrayDataset(collate([{"x": [1, 2]}])) for _ in range(2)]
    (batch,) = DataLoader(ConcatDataset(parts), 3, pad_last=True)
    assert plain(batch["x_length"]) == [2, 2, 0]


def test_joined_subsets_with_their_own_lists_of_indices():
    dataset = ArrayDataset(np.arange(10))
    picks = [[7, 1], range(8, 5, -1), [2, 2, -1]]
    (batch,) = DataLoader(ConcatDataset([Subset(dataset, x) for x in picks]), 8)
    assert plain(batch) == [7, 1, 8, 7, 6, 2, 2, 9]


def test_masked_indices_raise():
    with pytest.raises(ValueError, match="compressed"):
        Subset(range(3), np.ma.array([0, 1], mask=[0, 1]))
    assert list(Subset(range(3), np.ma.array([2, 1]))) == [2, 1]
