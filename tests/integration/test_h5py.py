import pickle

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import prefetch
from prefetch import ArrayDataset, DataLoader
from tests.integration.support import X
from tests.support import plain, read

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
    options = {
        "shuffle": True,
        "pad_last": True,
        "transform": transform,
        "num_workers": 2,
        "processes": False,
    }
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


@pytest.mark.subprocess
def test_an_hdf5_file_that_a_worker_cannot_open_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "TRUE")
    with h5py.File(tmp_path / "store.h5", "w") as store:
        store["x"] = np.arange(4)
        loader = DataLoader(ArrayDataset(store["x"]), 4, processes=True)
        with pytest.raises(OSError, match=r"open for writing, close it"):
            list(loader)
    assert read(loader) == [[0, 1, 2, 3]]
    (tmp_path / "store.h5").unlink()
    with pytest.raises(OSError, match="has gone"):
        list(loader)
