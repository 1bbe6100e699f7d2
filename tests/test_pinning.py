"""What is pinned and copied on the way to several devices, and over several passes."""

import gc

import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from prefetch import ArrayDataset, DataLoader, Pipeline, prefetch_to_device, to_device
from tests import support
from tests.recording_client import RecordingClient, count_copies
from tests.support import DEVICES

P = jax.P
MB = 2**20
DEVICE = jax.devices()[0]
GRID = support.mesh((-1, 2 - DEVICES % 2), ("data", "model"))
DATA = np.arange(96 * MB // 32, dtype=np.int32).reshape(96, -1)  # 8 rows are 1 MiB.


@pytest.fixture
def client(monkeypatch):
    client = RecordingClient(monkeypatch, lag=2)
    yield client
    client.finish_all()
    assert client.violations == []


def gathered(size=16, **options):
    return DataLoader(ArrayDataset(DATA), size, **options)


def generated(size=16):
    return Pipeline(lambda: iter(DATA.reshape(-1, size, DATA.shape[1])))


def on(*spec):
    return jax.NamedSharding(GRID, P(*spec))


PASSES = {
    "one pipeline": lambda loader, placed: placed,
    "a chain for each epoch": lambda loader, _: loader.prefetch_to_device(0, sharding=DEVICE),
    "the function": lambda loader, _: prefetch_to_device(loader, 0, sharding=DEVICE),
}


@pytest.mark.parametrize("make_pass", PASSES.values(), ids=PASSES)
def test_later_epochs_and_validation_pin_nothing_and_all_goes_with_the_pipeline(client, make_pass):
    loader = gathered()
    placed = loader.prefetch_to_device(0, sharding=DEVICE)
    with support.no_gc():
        assert np.array_equal(np.concatenate(list(make_pass(loader, placed))), DATA)
        pinned = client.ranges()
        for size in (8, 16):
            validation = generated(size).prefetch_to_device(0, sharding=DEVICE)
            assert np.array_equal(np.concatenate(list(validation)), DATA)
            next(iter(make_pass(loader, placed)))  # A pass that is cut short.
            assert np.array_equal(np.concatenate(list(make_pass(loader, placed))), DATA)
        client.finish_all()
        assert client.ranges() == pinned and client.pins == len(pinned) > 0
        del loader, placed, validation
        assert client.pinned == {} and client.restaged == 0


def test_streams_that_run_at_once_share_no_buffer(client):
    pipelines = [gathered(num_workers=2).prefetch_to_device(sharding=DEVICE) for _ in range(3)]
    for _ in range(2):
        for i, batches in enumerate(zip(*pipelines, strict=True)):
            assert all(np.array_equal(x, DATA[16 * i : 16 * i + 16]) for x in batches)


def test_worker_processes_keep_their_pinned_buffers_between_epochs(monkeypatch):
    client = RecordingClient(monkeypatch)
    loader = DataLoader(
        range(12), 1, num_workers=1, processes=True, transform=lambda i, _: np.full(2**20, i, "u1")
    )
    placed = loader.prefetch_to_device(sharding=DEVICE)
    for _ in range(2):
        assert len(list(placed)) == 12
        client.finish_all()
        support.assert_threads_end()
        assert len(client.pinned) == client.pins > 6 and client.restaged == 0
    del loader, placed
    gc.collect()
    assert client.pinned == {} and client.violations == []


STACKS = {
    "for pmap": (lambda: generated().stack(2).shard(axis=1), None),
    "for jit": (lambda: generated().stack(3), on(None, ("data", "model"))),
    "replicated in pairs": (lambda: generated().stack(2).prefetch(), on(None, "data")),
    "on both axes": (lambda: generated().stack(6), on("model", "data")),
    "sharded first": (lambda: generated().shard().stack(2), on(None, ("data", "model"))),
    "stacks of one": (lambda: generated().stack(1), on(None, "data")),
    "stacks of one for pmap": (lambda: gathered().stack(1).shard(axis=1), None),
    "columns": (generated, on("data", "model")),
    "the user's own stack": (lambda: generated(48).map(in_two).shard(axis=1), None),
    "gathered": (lambda: gathered(num_workers=2).stack(2), on(None, "data")),
    "gathered for pmap": (lambda: gathered().stack(3).shard(axis=1), None),
    "gathered and sharded": (lambda: gathered().shard().stack(2), on(None, ("data", "model"))),
    "gathered with a mask": (lambda: gathered(pad_last=True).prefetch().stack(2), on(None, "data")),
    "small batches": (lambda: gathered(8).pad_and_mask(8).stack(4), on(None, "data")),
    "batched": (lambda: Pipeline(list(DATA)).batch(16).stack(2), on(None, "data")),
    "collated": (lambda: DataLoader(list(DATA), 16).stack(3).shard(axis=1), None),
}


def in_two(batch):
    return batch.reshape(2, -1, batch.shape[1])


@pytest.mark.parametrize(("chain", "sharding"), STACKS.values(), ids=STACKS)
def test_each_devices_part_is_dense_pinned_and_written_once(client, monkeypatch, chain, sharding):
    expected = list(chain())
    copied = count_copies(monkeypatch)
    placed = list(chain().prefetch_to_device(sharding=sharding))
    assert client.puts == len(expected) and client.restaged == 0
    assert sum(copied) == DATA.nbytes
    assert all(map(np.array_equal, jax.tree.leaves(placed), jax.tree.leaves(expected)))


def test_a_stack_from_worker_processes_is_copied_once(client, monkeypatch):
    loader = DataLoader(
        range(32), 8, num_workers=1, processes=True, transform=lambda i, _: np.full(2**17, i, "u1")
    )
    copied = count_copies(monkeypatch)
    placed = list(loader.stack(2).prefetch_to_device(sharding=on(None, "data")))
    assert np.stack(placed)[..., -1].ravel().tolist() == list(range(32))
    assert sum(copied) <= 4 * MB and client.restaged == 0


def wide():
    return Pipeline([{"x": x.astype(np.int64), "name": "a"} for x in DATA[:48].reshape(3, 16, -1)])


def fails_on_the_second_batch(row, _):
    if DATA[8, 0] <= row[0] < DATA[16, 0]:
        raise support.Boom
    return {"x": row, "y": -row, "mixed": row.astype(np.int16 if row[0] else np.int32)}


def with_list_columns():
    columns = {"id": np.arange(96), "x": list(DATA), "y": list(-DATA)}
    return DataLoader(ArrayDataset(columns), 16)


class Checked(dict):
    def __init__(self, entries):
        super().__init__(entries)
        assert all(isinstance(x, np.ndarray | jax.Array) for x in self.values())


ODD = {
    "a container of the user's, gathered": (
        lambda: DataLoader(ArrayDataset(Checked({"x": DATA})), 16).stack(2),
        on(None, "data"),
    ),
    "a container of the user's, collated": (
        lambda: DataLoader([Checked({"x": x}) for x in DATA], 16).stack(2).shard(axis=1),
        None,
    ),
    "columns that are lists": (lambda: with_list_columns().stack(2), on(None, "data")),
    "a format": (lambda: gathered().stack(2), Format(Layout((2, 1, 0)), on(None, "data"))),
    "a batch goes missing": (
        lambda: DataLoader(
            list(DATA), 8, transform=fails_on_the_second_batch, max_errors=8, num_workers=2
        ).stack(3, drop_last=True),
        on(None, "data"),
    ),
    "padded before": (lambda: gathered().pad_and_mask(24, fill="edge").stack(4), on(None, "data")),
    "sharded otherwise before": (lambda: gathered().shard(2).stack(2), on(None, None, "data")),
    "a stack of the same batches": (
        lambda: gathered().take(1).repeat(4).stack(2),
        on(None, "data"),
    ),
    "narrowed, with a filler": (lambda: wide().pad_and_mask(16).stack(2), on(None, "data")),
    "padded after": (lambda: generated().stack(3).pad_and_mask(4), on("model")),
    "sharded, then cut otherwise": (
        lambda: generated().stack(2).shard(2, axis=1),
        on(None, "model"),
    ),
    "sharded along the stack": (lambda: generated().stack(6).shard(2), on(None, None, "data")),
    "stacks of stacks": (lambda: gathered().stack(2).stack(3), on(None, None, "data")),
    "a tree of shardings": (
        lambda: gathered(pad_last=True).stack(4),
        (on(None, "data"), on("model")),
    ),
}


@pytest.mark.parametrize(("chain", "sharding"), ODD.values(), ids=ODD)
def test_any_large_stack_arrives_as_it_is_on_the_host(chain, sharding):
    def leaves(batches):
        return jax.tree.leaves([dict(x) if isinstance(x, Checked) else x for x in batches])

    expected = leaves(chain())
    for placed in (
        list(chain().prefetch_to_device(sharding=sharding)),
        [to_device(batch, sharding=sharding) for batch in chain()],
    ):
        assert all(np.array_equal(*x) for x in zip(leaves(placed), expected, strict=True))


@pytest.mark.eight_devices
def test_a_large_stack_is_still_checked():
    too_wide = Pipeline([np.full((8, 2**15), 2**40)] * 2).stack(2)
    with pytest.raises(ValueError, match="would wrap"):
        list(too_wide.prefetch_to_device(sharding=on(None, "data")))
    with pytest.raises(ValueError, match="has 6 rows, which 4 devices"):
        list(generated(6).stack(2).prefetch_to_device(sharding=on(None, "data")))
    with pytest.raises(ValueError, match="has 6 rows, which 8 devices"):
        list(generated(6).stack(2).shard(axis=1).prefetch_to_device())


@pytest.mark.parametrize(("setting", "fraction"), [("", 1), ("1", 1), ("0", 0)])
def test_a_variable_turns_pinning_off_and_the_report_tells(client, monkeypatch, setting, fraction):
    monkeypatch.setenv("PREFETCH_PIN", setting)
    stream = prefetch_to_device(generated(), sharding=DEVICE)
    assert np.array_equal(np.concatenate(list(stream)), DATA)
    report = stream.report()
    assert report.pinned_fraction == report.metrics()["pinned_fraction"] == fraction
    assert ("pinned memory: 100%" if fraction else "Nothing went from pinned") in str(report)
    assert bool(client.pins) == bool(fraction) != bool(client.restaged)


def test_a_setting_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("PREFETCH_PIN", "off")
    with pytest.raises(ValueError, match="Set it to 0"):
        next(prefetch_to_device(generated(), sharding=DEVICE))


def test_a_stream_with_no_device_stage_reports_nothing_of_pinning():
    report = iter(generated()).report()
    assert report.pinned_fraction is None and "pinned" not in f"{report}{report.metrics()}"
