import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from prefetch import ArrayDataset, DataLoader, Pipeline, to_device
from tests import support
from tests.devices.support import DATA, MB, gathered, generated
from tests.memory.support import on
from tests.recording_client import count_copies


@pytest.mark.subprocess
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
    columns = {"id": np.arange(96), "x": np.fromiter(DATA, object), "y": np.fromiter(-DATA, object)}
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
            list(DATA),
            8,
            transform=fails_on_the_second_batch,
            max_errors=8,
            num_workers=2,
            processes=False,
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
