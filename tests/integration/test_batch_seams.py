"""Batches that hold other libraries' tables, images, stores and tensors."""

import pickle

import grain
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import zarr
from flax import struct
from PIL import Image
from torch.nn.utils import rnn

import prefetch
from prefetch import ArrayDataset, Collate, DataLoader, Pipeline, to_device
from prefetch._batch.batcher import Batcher
from prefetch._interop import dlpack
from prefetch._memory.memory import ORDINARY
from tests.support import plain, read

DEVICE = jax.devices()[0]
WITH_NULLS = {
    "pyarrow": pa.array,
    "chunked": lambda values: pa.chunked_array([values]),
    "pandas": lambda values: pd.Series(values, dtype="Int64"),
    "dictionary": lambda values: pa.array(values).dictionary_encode(),
    "categorical": pd.Categorical,
    "table": lambda values: pa.table({"a": [0.5, 1.5], "b": values}),
}


@pytest.mark.parametrize("make", WITH_NULLS.values(), ids=WITH_NULLS)
def test_integers_with_a_null_never_change_silently(make):
    for call in (lambda batch: to_device(batch, sharding=DEVICE), ArrayDataset):
        with pytest.raises(ValueError, match=r"\['id'\] has integers.*float32.*nulls"):
            call({"id": make([2**24 + 1, None])})
        with pytest.warns(RuntimeWarning, match="nulls"):
            call({"id": make([1, None])})


def test_lists_of_integers_with_a_null_never_change_silently():
    with pytest.raises(ValueError, match="stay exact"):
        ArrayDataset({"id": pa.array([[2**24 + 1, None], [1, 2]])})
    (batch,) = DataLoader(ArrayDataset({"id": pa.array([[2**24 + 1, 0], [1, 2]])}), 2)
    assert batch["id"].tolist() == [[2**24 + 1, 0], [1, 2]]


def test_tables_that_lose_nothing_are_placed_in_silence():
    batch = [pa.array([2**24 + 1]), pa.array([1e30, None]), pd.DataFrame({"a": [1], "b": [1e30]})]
    assert plain(to_device(batch, sharding=DEVICE)[0]) == [2**24 + 1]
    with pytest.raises(ValueError, match="stay exact"):
        to_device(pd.DataFrame({"id": [2**24 + 1], "x": [0.5]}), sharding=DEVICE)


def test_a_list_of_images_has_one_row_for_each_image():
    images = [Image.new("RGB", (3, 4), (i, i, i)) for i in range(2)]
    sharded = prefetch.shard({"image": images, "clip": [images, images]}, 2)
    assert sharded["image"].shape == (2, 1, 4, 3, 3) and sharded["clip"].shape == (2, 1, 2, 4, 3, 3)
    assert sharded["image"][:, 0, 0, 0, 0].tolist() == [0, 1]
    assert prefetch.pad_and_mask({"image": images}, 3)["mask"].tolist() == [1, 1, 0]
    dataset = ArrayDataset({"image": images})
    assert len(dataset) == 2 and isinstance(dataset[1]["image"], Image.Image)
    assert next(iter(DataLoader(dataset, 2)))["image"].shape == (2, 4, 3, 3)
    assert [column.shape for column in Collate()([images] * 5)] == [(5, 4, 3, 3)] * 2
    for other in (Image.new("RGB", (3, 6)), None):
        with pytest.raises(ValueError, match=r"batch\['image'\] is a list of images.*row 2"):
            prefetch.shard({"image": [*images, other]}, 1)


X = np.arange(20).reshape(10, 2)
NAMES = [f"n{i}".encode() for i in range(10)]


@pytest.fixture
def hdf5(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(x=X, name=NAMES, y=X[:, 0])
    with h5py.File(tmp_path / "data.h5") as file:
        yield file


@pytest.mark.parametrize("store", ["hdf5", "zarr"])
@pytest.mark.parametrize("transform", [None, lambda example, rng: example])
def test_a_stored_array_is_read_on_demand(store, transform, hdf5, monkeypatch):
    monkeypatch.setattr(h5py.Dataset, "__array__", None)
    monkeypatch.setattr(zarr.Array, "__array__", None)
    stored = hdf5 if store == "hdf5" else {"x": zarr.array(X), "y": zarr.array(X[:, 0])}
    dataset = ArrayDataset({"x": stored["x"], "y": stored["y"], "name": hdf5["name"]})
    in_memory = ArrayDataset({"x": X, "y": X[:, 0], "name": NAMES})
    options = {"shuffle": True, "pad_last": True, "transform": transform, "num_workers": 2}
    assert read(DataLoader(dataset, 4, **options)) == read(DataLoader(in_memory, 4, **options))
    for index in (-1, slice(7, 2, -2)):
        assert plain(dataset[index]) == plain(in_memory[index])
    with pytest.raises(IndexError):
        dataset[10]


def test_an_hdf5_dataset_outlives_its_open_file_and_pickles(hdf5, tmp_path):
    dataset = ArrayDataset(hdf5["x"])
    pickled = pickle.dumps(dataset)
    hdf5.close()
    assert dataset[3].tolist() == pickle.loads(pickled)[3].tolist() == [6, 7]
    (tmp_path / "data.h5").unlink()
    with pytest.raises(OSError, match=r"array\[:\]"):
        pickle.loads(pickled)[3]


def test_columns_of_strings_from_any_library(hdf5):
    columns = {"x": X, "a": hdf5["name"].asstr(), "b": pd.Series(NAMES), "c": pa.array(NAMES)}
    batch = next(iter(DataLoader(ArrayDataset(columns), 2)))
    assert batch["a"] == ["n0", "n1"] and batch["b"] == batch["c"] == NAMES[:2]
    names = prefetch.unpad({"x": X[:3], "name": pd.Series(NAMES[:3])}, np.array([1, 0, 1]))["name"]
    assert list(names) == [b"n0", b"n2"]


def test_a_table_that_indexes_by_column_is_refused():
    for table in (pd.DataFrame(X), pa.table({"a": X[:, 0]})):
        with pytest.raises(TypeError, match="columns, not its rows.*ArrayDataset"):
            DataLoader(table, 2)
    frame = pd.DataFrame({"a": X[:, 0]}).iloc[::-1]
    dataset = ArrayDataset({name: frame[name] for name in frame.columns})
    assert plain(next(iter(DataLoader(dataset, 2)))) == {"a": [18, 16]}


def test_the_gaps_of_a_filtered_grain_dataset_never_become_rows():
    names = grain.MapDataset.source(["a", "", "b"]).filter(bool)
    with pytest.raises(ValueError, match="index 1 is None.*to_iter_dataset"):
        list(DataLoader(names, 3))
    assert list(Pipeline(names).batch(3)) == [["a", "b"]]


def test_a_flax_struct_with_static_fields_that_differ_is_refused():
    @struct.dataclass
    class Audio:
        wave: np.ndarray
        rate: int = struct.field(pytree_node=False)

    with pytest.raises(ValueError, match="8000.*44100"):
        Collate()([Audio(np.ones(2), 8000), Audio(np.ones(2), 44100)])


def test_packed_and_sparse_tensors_stay_untouched_on_the_host():
    special = {
        "packed": rnn.pack_sequence([torch.ones(2), torch.ones(1)]),
        "sparse": torch.eye(2).to_sparse(),
    }
    loader = DataLoader(range(2), 2, collate_fn=lambda x: {"y": torch.tensor(x), **special})
    (batch,) = loader.pad_and_mask(8).shard().prefetch_to_device()
    assert all(batch[name] is value for name, value in special.items())
    (copied,) = Pipeline([special], copy=True)
    assert isinstance(copied["packed"], rnn.PackedSequence) and copied["sparse"].is_sparse
    assert copied["packed"].data.data_ptr() != special["packed"].data.data_ptr()


def test_pad_last_with_torchs_collators():
    sequences = [torch.full((n,), n) for n in (1, 2, 3)]

    def run(collate):
        return Batcher(collate, False, True)(sequences, 5, ORDINARY)

    def longest_first(examples):
        return sorted(examples, key=len, reverse=True)

    def packed(examples):
        lengths = torch.tensor([len(example) for example in examples])
        return rnn.pack_sequence(examples, enforce_sorted=False), lengths

    tokens, mask = run(lambda examples: rnn.pad_sequence(longest_first(examples)))
    assert isinstance(tokens, torch.Tensor) and tokens[0, mask > 0].tolist() == [3, 2, 1]
    assert run(packed)[0][0].batch_sizes[0] == 5
    (_, lengths), mask = run(lambda examples: packed(longest_first(examples)))
    assert lengths[mask > 0].tolist() == [3, 2, 1]


BASE = torch.arange(24.0).reshape(4, 6)
TENSORS = {
    "plain": lambda: BASE.clone(),
    "transposed": lambda: BASE.clone().T,
    "sliced": lambda: BASE.clone()[1:, ::2],
    "expanded": lambda: BASE.clone()[:1].expand(4, 6),
    "with a gradient": lambda: BASE.clone().requires_grad_(),
    "bfloat16": lambda: BASE.bfloat16(),
    "float64": lambda: BASE.double(),
    "int64": lambda: BASE.long(),
    "uint64": lambda: BASE.to(torch.uint64),
    "bool": lambda: BASE > 3,
    "conjugate": lambda: (BASE * 1j).conj(),
    "empty": lambda: BASE.long()[:0],
}


@pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
def test_the_route_for_a_tensor_on_a_gpu_gives_what_the_one_through_the_host_does(
    make, monkeypatch
):
    tensor = make().cuda() if torch.cuda.is_available() else make()
    expected = to_device(tensor, sharding=DEVICE)
    monkeypatch.setattr(dlpack, "can_import", torch.is_tensor)
    monkeypatch.setattr("prefetch._devices.transfer._on_accelerator", lambda _: True)
    monkeypatch.setattr("prefetch._batch.foreign.to_numpy", None)
    placed = to_device(tensor, sharding=DEVICE)
    tensor.untyped_storage().fill_(0)
    assert placed.dtype == expected.dtype and plain(placed) == plain(expected)


def test_dlpack_alone_would_wrap_and_share_but_the_route_does_neither(monkeypatch):
    monkeypatch.setattr(dlpack, "can_import", torch.is_tensor)
    large = torch.tensor([2**32 + 5])
    assert jnp.from_dlpack(large).tolist() == [5]
    with pytest.raises(ValueError, match="is int64 and holds 4294967301"):
        to_device(large, sharding=DEVICE)
    tensor = torch.zeros(64)
    shared = jnp.from_dlpack(tensor)
    private = dlpack.to_jax(tensor, "tensor")
    tensor += 1
    assert np.asarray(shared).all() and not np.asarray(private).any()
