"""Where batches meet the user's own types."""

import collections
import copy
import dataclasses
import pickle
import threading
import types
from typing import Any, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import prefetch
from prefetch import ArrayDataset, Collate, Concat, DataLoader, Pipeline, split_host_fields, unpad
from prefetch._batch.dataset import gather
from tests import support
from tests.support import plain

CLONES = {"pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}
clones = pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Audio:
    wave: Any
    rate: int = dataclasses.field(metadata={"static": True})


class Pair(NamedTuple):
    x: Any
    y: Any


def test_static_fields_must_agree():
    def collate(*rates):
        return Collate()([{"audio": Audio(np.ones(2), rate)} for rate in rates])["audio"]

    assert collate(8000, 8000).rate == 8000
    with pytest.raises(ValueError, match=r"'audio'.*8000.* in example 0.*44100.* in example 2"):
        collate(8000, 8000, 44100)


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


def test_unpad_warns_where_either_level_of_a_list_of_records_could_be_the_examples():
    records = [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]
    mask = np.array([0, 1])
    with pytest.warns(RuntimeWarning, match="either could be the examples"):
        real = unpad({"y": np.arange(2), "meta": records}, mask)
    assert real["meta"] == [records[1]]
    real = unpad({"y": np.arange(2), "meta": np.array(records)}, mask)
    assert list(real["meta"]) == [records[1]]


def test_unpad_warns_of_a_joined_field_that_only_happens_to_fit_the_mask():
    collate = Collate({"x": Concat([4])})
    (batch,) = DataLoader([{"x": [1, 2, 3]}, {"x": []}], 4, pad_last=True, collate_fn=collate)
    with pytest.warns(RuntimeWarning, match="joined by Concat"):
        unpad(batch["x"], batch["mask"])
    assert unpad(batch["x"], batch["x_segment_ids"] < 2).tolist() == [1, 2, 3]


def test_unpad_leaves_a_list_that_does_not_line_up():
    outputs = {"y": np.arange(3), "real": ["a", "c"], "classes": list("vwxyz"), "sums": (1, 2, 3)}
    assert plain(unpad(outputs, np.array([1, 0, 1]))) == {**outputs, "y": [0, 2]}


def test_split_host_fields():
    x = np.ones(2)
    step = jnp.array(3)
    batch = {
        "x": x,
        "id": ["a"],
        "n": 1,
        "step": step,
        "in": {"t": [1], "s": "s"},
        "p": Pair(x, "y"),
    }
    arrays, host = split_host_fields(collections.UserDict(batch))
    assert plain(arrays) == {"x": [1, 1], "step": 3, "in": {"t": [1]}, "p": ([1, 1], None)}
    assert host == {"id": ["a"], "n": 1, "in": {"s": "s"}, "p": Pair(None, "y")}
    assert arrays["x"] is x and plain(jax.jit(lambda b: b)(arrays)) == plain(arrays)
    assert split_host_fields({"id": ["a"]}) == ({}, {"id": ["a"]})
    assert split_host_fields({"x": x})[1] == {} and split_host_fields(x)[1] is None
    skipped = Collate({"raw": "skip"})([{"raw": x, "y": 1}])
    assert [list(half) for half in split_host_fields(skipped)] == [["y"], ["raw"]]


def test_a_list_of_arrays_is_one_column_where_the_others_show_it():
    images = [np.full((3, 2), i) for i in range(5)]
    (batch,) = DataLoader(ArrayDataset({"image": images, "y": np.arange(5)}), 5)
    assert plain(batch["image"]) == np.stack(images).tolist()
    assert len(ArrayDataset({"ragged": [np.ones(n) for n in range(1, 5)]})) == 4
    assert ArrayDataset({"y": np.arange(2), "meta": [{"a": 1}, {"a": 2}]})[1]["meta"] == {"a": 2}
    assert len(ArrayDataset({"columns": images, "y": np.arange(3)})[0]["columns"]) == 5
    assert len(ArrayDataset(images[:2])) == len(ArrayDataset({"x": tuple(images)})) == 3


@pytest.mark.parametrize("wrap", [lambda x: {"image": x}, list, lambda x: {"x": x[:3], "y": x[0]}])
def test_a_list_of_arrays_that_could_be_either_is_warned_of(wrap):
    with pytest.warns(RuntimeWarning, match=r"np.stack\(arrays\).*tuple") as caught:
        ArrayDataset(wrap([np.ones((3, 2))] * 5))
    assert len(caught) == 1


def test_changing_an_example_leaves_the_dataset_as_it_was():
    def spoil(example, rng):
        for array in example.values():
            array += 1
        return example

    objects = np.empty(4, object)
    objects[:] = [np.zeros(2) for _ in range(4)]
    columns = {"x": np.zeros((4, 2)), "list": [np.zeros(2) for _ in range(4)], "objects": objects}
    dataset = ArrayDataset(columns)
    spoil(dataset[0], None)
    dataset[1:3]["x"][...] = 7
    for _ in range(2):
        assert support.read(DataLoader(dataset, 4, transform=spoil)) == [
            dict.fromkeys(columns, [[1, 1]] * 4)
        ]


@hypothesis.given(
    st.lists(st.integers(-6, 5), min_size=1, max_size=8),
    st.sampled_from([1, 2**10, 2**17]),
    st.sampled_from([1, 2]),
)
def test_a_gather_equals_collating_the_rows(indices, width, step):
    dataset = ArrayDataset(
        {"x": np.arange(6 * width * step).reshape(6, -1)[:, ::step], "s": list("abcdef")}
    )
    batch = gather(dataset, np.array(indices))
    expected = Collate()([dataset[index] for index in indices])
    assert np.array_equal(batch["x"], expected["x"]) and batch["s"] == expected["s"]
    with pytest.raises(IndexError):
        gather(ArrayDataset(dataset[:]["x"]), np.array([*indices, 6]))


@clones
def test_an_array_dataset_can_be_copied(clone):
    dataset = ArrayDataset(
        {"b": Pair(np.arange(3), None), "a": Audio(np.eye(3), 8), "s": list("xyz")}
    )
    assert support.read(DataLoader(clone(dataset), 2)) == support.read(DataLoader(dataset, 2))
    assert list(clone(dataset)[0]) == ["b", "a", "s"]


@clones
def test_a_copied_batch_remembers_its_groups_and_skipped_fields(clone):
    collate = clone(Collate({"x": Concat(groups=2), "id": "skip"}))
    batch = clone(collate([{"x": [1], "id": 0}, {"x": [2, 3], "id": 1}]))
    assert plain(prefetch.shard(batch, 2)["x"]) == [[1, 0], [2, 3]]
    assert prefetch.shard(batch, 2)["id"] == [0, 1]
    with pytest.raises(ValueError, match=r"Concat\(groups=2\)"):
        prefetch.shard(batch, 1)


class Holder:
    def __init__(self, value):
        self.value = value
        self.lock = threading.Lock()
        self.itself = self


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


HOLDERS = {
    "object": (Holder, lambda item: item.value),
    "slots": (Slotted, lambda item: item.value),
    "namespace": (lambda x: types.SimpleNamespace(value=x), lambda item: item.value),
    "nested": (
        lambda x: {"a": Holder([{"b": Slotted(x)}])},
        lambda item: item["a"].value[0]["b"].value,
    ),
    "deque": (lambda x: collections.deque([x]), lambda item: item[0]),
    "memoryview": (memoryview, lambda item: item),
}


@pytest.mark.parametrize(("wrap", "unwrap"), HOLDERS.values(), ids=HOLDERS)
def test_copy_reaches_an_array_inside_any_object(wrap, unwrap):
    def source():
        buffer = np.zeros(2)
        item = wrap(buffer)
        for i in range(3):
            buffer[...] = i
            yield item

    assert [unwrap(item)[0] for item in list(Pipeline(source, copy=True))] == [0, 1, 2]


def test_copy_leaves_an_object_with_no_array_as_it_is():
    items = [Holder([1, "a"]), np, len, threading.current_thread(), Holder]
    assert all(new is old for new, old in zip(Pipeline(items, copy=True), items, strict=True))


@pytest.mark.parametrize("dtype", [np.uint8, ">i4", jnp.bfloat16, jnp.float8_e5m2, bool, complex])
@pytest.mark.parametrize(
    "view", [lambda x: x, np.transpose, lambda x: x[::2], lambda x: x[0, 0, ...]]
)
def test_small_examples_of_any_dtype_and_strides_are_stacked(dtype, view):
    examples = [view(np.arange(i, i + 6).reshape(3, 2).astype(dtype)) for i in range(3)]
    batch = Collate()(examples)
    assert batch.tolist() == np.stack(examples).tolist()
    assert batch.dtype.name == np.dtype(dtype).name and batch.flags.writeable


def test_the_batch_modules_work_without_importing_jax():
    support.script(
        """
        import collections, importlib, pkgutil, sys, types
        import numpy as np

        package = sys.modules["prefetch"] = types.ModuleType("prefetch")
        package.__path__ = ["prefetch"]
        for module in pkgutil.iter_modules(["prefetch/_batch"]):
            importlib.import_module(f"prefetch._batch.{module.name}")
        from prefetch._batch import collate, copies, dataset, padding

        Pair = collections.namedtuple("Pair", "x y")
        rows = dataset.ArrayDataset({"pair": Pair(np.eye(2), ["a", "b"])})
        batch = collate.Collate()([copies.copy_arrays(rows[0]), rows[1]])
        assert padding.pad_and_mask(batch, 3)["pair"].x.shape == (3, 2)
        assert not {"jax", "chex", "absl", "torch"} & set(sys.modules)
        """
    )


def test_jax_arrays_are_padded_under_a_transfer_guard():
    batch = {"w": jax.numpy.ones(2), "key": jax.random.split(jax.random.key(0), 2)}
    with jax.transfer_guard("disallow"):
        padded = prefetch.pad_and_mask(batch, 3, mask_key="w")
    assert padded["w"].tolist() == [1, 1, 0] and padded["key"].shape == (3,)
