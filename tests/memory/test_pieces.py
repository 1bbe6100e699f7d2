import jax
import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from prefetch._memory.memory import Memory
from prefetch._memory.pieces import Pieces, even_cuts
from tests.devices.support import DATA, gathered, generated
from tests.memory.support import on
from tests.recording_client import count_copies


def read_only():
    """A snapshot is laid out by device only for a stack that is cut along its rows alone."""
    batches = DATA.reshape(-1, 16, DATA.shape[1])
    batches.flags.writeable = False
    return Pipeline(lambda: iter(batches))


STACKS = {
    "for pmap": (lambda: generated().stack(2).shard(axis=1), None),
    "for jit": (lambda: generated().stack(3), on(None, ("data", "model"))),
    "replicated in pairs": (lambda: generated().stack(2).prefetch(), on(None, "data")),
    "on both axes": (lambda: read_only().stack(6), on("model", "data")),
    "sharded first": (lambda: generated().shard().stack(2), on(None, ("data", "model"))),
    "stacks of one": (lambda: generated().stack(1), on(None, "data")),
    "stacks of one for pmap": (lambda: gathered().stack(1).shard(axis=1), None),
    "a map's fields": (lambda: Pipeline(range(6)).map(sixteen_rows).stack(2), on(None, "data")),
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


def sixteen_rows(i):
    return {"x": DATA[16 * i : 16 * i + 16]}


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


def test_a_state_does_not_depend_on_how_snapshots_were_laid_out():
    with iter(generated().stack(2).prefetch_to_device(sharding=on(None, "data"))) as stream:
        next(stream)
    resumed = generated().stack(2).iterate(stream.state())
    assert np.array_equal(next(resumed).reshape(32, -1), DATA[32:64])


def test_threads_may_divide_the_rows_of_pieces_anywhere():
    class InThrees(Memory):
        def share(self, work, rows, nbytes):
            for start in range(0, rows, 3):
                work(slice(start, min(start + 3, rows)))

    values = np.arange(40).reshape(20, 2)
    cut = Pieces(values.shape, even_cuts(values.shape, 4, 0), np.zeros((4, 5, 2), int))
    cut.fill(lambda rows, out: np.copyto(out, values[rows]), InThrees())
    assert np.array_equal(cut, values)
