import pickle

import dask.array
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from prefetch import ArrayDataset, Collate, ConcatDataset, DataLoader, to_device
from tests.integration.support import DEVICE
from tests.support import plain, read

CUBE = np.arange(6 * 2 * 2, dtype=np.float32).reshape(6, 2, 2)
WEATHER = xr.Dataset(
    {"heat": (("day", "band", "x"), CUBE), "rain": ("day", CUBE[:, 0, 0])},
    {"day": np.arange(6) * 7, "band": ["red", "blue"], "station": "north"},
    {"source": "model"},
)
EXPECTED = [{"heat": CUBE.tolist(), "rain": CUBE[:, 0, 0].tolist()}]


@pytest.mark.parametrize("chunks", [None, {}], ids=["lazy", "dask"])
def test_a_store_is_read_a_batch_at_a_time(chunks, tmp_path, monkeypatch):
    path = tmp_path / "weather.zarr"
    by_day = {"heat": {"chunks": (1, 2, 2)}}
    WEATHER.drop_vars(["band", "station"]).to_zarr(path, encoding=by_day, consolidated=False)
    store = xr.open_zarr(path, chunks=chunks, consolidated=False)
    keys, get = [], zarr.storage.LocalStore.get
    monkeypatch.setattr(
        zarr.storage.LocalStore, "get", lambda *a, **k: keys.append(a[1]) or get(*a, **k)
    )
    dataset = ArrayDataset(store)
    assert plain(next(iter(DataLoader(dataset, 2)))["heat"]) == CUBE[:2].tolist()
    assert sum(key.startswith("heat/") for key in keys) == 2
    assert read(DataLoader(pickle.loads(pickle.dumps(dataset)), 6)) == EXPECTED


def test_examples_that_are_datasets_collate_to_a_dict_and_reach_a_transform_whole():
    def check(example, _):
        assert example.source == "model" and example.station == "north"
        return example

    days = [WEATHER.isel(day=i) for i in range(6)]
    for transform in (None, check):
        (batch,) = DataLoader(days, 6, transform=transform)
        assert type(batch) is dict and [plain(batch)] == EXPECTED
    assert [plain(to_device(WEATHER, sharding=DEVICE))] == EXPECTED


@pytest.mark.parametrize(
    "change",
    [lambda x: x.transpose(..., "band"), lambda x: x.sortby("band")],
    ids=["axes", "labels"],
)
def test_arrays_whose_axes_differ_are_not_joined(change):
    heat = WEATHER["heat"]
    for collate in (Collate(), Collate({"heat": "pad"})):
        with pytest.raises(ValueError, match="'heat' is an array with the axes.*example 1"):
            collate([{"heat": heat[0]}, {"heat": change(heat[1])}])
    with pytest.raises(ValueError, match="axes.*part 1"):
        ConcatDataset([ArrayDataset(heat), ArrayDataset(change(heat))])


def test_columns_whose_rows_do_not_line_up_are_refused():
    heat = WEATHER["heat"][:2]
    with pytest.raises(ValueError, match=r"\['b'\] has the axis 'x' first"):
        ArrayDataset({"a": heat, "b": heat.transpose()})
    with pytest.raises(ValueError, match="another order"):
        ArrayDataset({"a": heat, "b": heat[::-1]})
    assert len(ArrayDataset({"today": heat, "next week": WEATHER["heat"][1:3]})) == 2


@pytest.fixture
def netcdf(tmp_path):
    with netCDF4.Dataset(tmp_path / "sea.nc", "w") as file:
        file.createDimension("day", 4)
        file.createVariable("gaps", "i4", "day")[:] = np.ma.masked_equal([1, 2, 0, 4], 0)
        file.createVariable("floats", "f4", "day")[:] = file["gaps"][:]
        packed = file.createVariable("deep/packed", "i2", "day")
        packed.scale_factor = 0.5
        packed[:] = [0.5, 1, 1.5, 2]
    return tmp_path / "sea.nc"


def test_masked_cells_never_arrive_as_data(netcdf):
    lazy = dask.array.from_array(np.ma.masked_equal([1, 2, 0, 4], 0), 2)
    with netCDF4.Dataset(netcdf) as file:
        for column in (file["gaps"], lazy):
            for call in (
                lambda x: list(DataLoader(ArrayDataset(x), 4)),
                lambda x: ArrayDataset(x)[2],
                lambda x: to_device(x, sharding=DEVICE),
            ):
                with pytest.raises(ValueError, match=r"\['sea'\] is a masked array"):
                    call({"sea": column})
        np.testing.assert_array_equal(ArrayDataset(file["floats"])[:], [1, 2, np.nan, 4])


@pytest.mark.parametrize(("scaled", "values"), [(True, [0.5, 1, 1.5, 2]), (False, [1, 2, 3, 4])])
def test_a_netcdf_variable_outlives_its_open_file_with_its_settings(netcdf, scaled, values):
    with netCDF4.Dataset(netcdf) as file:
        file["deep/packed"].set_auto_scale(scaled)
        parts = [ArrayDataset(file["deep/packed"]) for _ in range(2)]
    for dataset in (ConcatDataset(parts), pickle.loads(pickle.dumps(ConcatDataset(parts)))):
        assert read(DataLoader(dataset, 4, num_workers=2)) == [values] * 2
