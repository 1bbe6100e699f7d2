import itertools
import os
import sys
import tracemalloc

import jax
import numpy as np
import pytest

from prefetch import ArrayDataset, Collate, Pad
from prefetch._batch.collate import collate_into
from prefetch._batch.padding import pad_into
from prefetch._batch.stacking import stack_batches
from prefetch._datasets.dataset import gather
from prefetch._devices import staging, transfer
from prefetch._memory import buffers
from tests.devices.support import MB, Stage, refilled, wrong_batches
from tests.recording_client import RecordingClient, is_copied_on_write


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(buffers, "MAX_BYTES", 4 * MB)
    client = RecordingClient(monkeypatch)
    yield client
    assert client.violations == []


def test_a_loop_that_runs_ahead_gets_right_data_from_a_few_pinned_buffers(client):
    transfers = list(map(Stage().place, refilled(20)))
    assert wrong_batches(transfers) == 0
    assert client.pins == 4 and all(each.is_pinned for each in transfers)


def test_control_a_buffer_that_is_reused_before_jax_lets_go_gives_wrong_data(client, monkeypatch):
    buffer = buffers.new_buffer(MB, is_shared=True)
    monkeypatch.setattr(buffers.Buffer, "is_free", lambda self: True)
    monkeypatch.setattr(buffers.BufferPool, "_choose", lambda *_: buffer)
    assert wrong_batches(list(map(Stage().place, refilled(20)))) == 19


@pytest.mark.parametrize("size", [64, MB // 2, MB])
def test_control_without_the_private_copy_a_refilled_source_gives_wrong_data(client, size):
    assert wrong_batches(list(map(Stage().place, refilled(3, size)))) == 0
    assert wrong_batches(list(map(Stage(private=True).place, refilled(3, size)))) == 2


def test_control_without_a_nudge_the_wait_frees_nothing(client, monkeypatch):
    monkeypatch.setattr(staging, "_nudge", lambda device: None)
    monkeypatch.setattr(staging, "_LONGEST_WAIT", 0.01)
    transfers = list(map(Stage().place, refilled(6)))
    assert [each.is_pinned for each in transfers] == [True] * 4 + [False] * 2


def test_a_buffer_that_jax_keeps_is_waited_for_only_once(client, monkeypatch):
    monkeypatch.setattr(staging, "_LONGEST_WAIT", 0.2)
    client.is_stalled = True
    batches = map(Stage().place, refilled(9))
    transfers = list(itertools.islice(batches, 5))
    nudges = client.nudges
    transfers += batches
    assert client.nudges == nudges > 0 and wrong_batches(transfers) == 0


def test_nothing_waits_for_a_buffer_that_jax_does_not_hold_or_after_a_cancel(client):
    stage = Stage()
    held = [stage.memory.empty((MB,), np.uint8) for _ in range(4)]
    stage.place(held[0]).finish()
    client.finish_all()
    assert not stage.memory.has_lent(stage.memory.empty((MB,), np.uint8))
    assert wrong_batches(list(map(Stage(is_cancelled=lambda: True).place, refilled(6)))) == 0
    assert client.nudges == 0


def test_every_buffer_is_unpinned_after_close_but_not_during_its_transfer(client):
    stage = Stage()
    transfers = list(map(stage.place, refilled(3)))
    stage.memory.close()
    del stage
    assert len(client.pinned) == 3
    client.finish_all()
    assert client.pinned == {} and wrong_batches(transfers) == 0


def test_control_the_stand_in_notices_a_broken_rule(client):
    Stage().place(np.zeros(MB, np.uint8))
    ((address, size),) = client.ranges()
    client.dma_map(address, size)
    client.dma_unmap(address)
    client.dma_unmap(address)
    assert client.violations == ["pinned twice", "unpinned during a transfer", "unpinned twice"]
    client.violations.clear()
    client.dma_map(address, size)
    client.finish_all()


def test_control_the_stand_in_restages_what_is_strided_or_not_all_pinned(client):
    block = Stage().memory.empty((4, MB // 4), np.uint8)
    longer = np.lib.stride_tricks.as_strided(block, (5, MB // 4))
    for array, is_pinned in [
        (block, True),
        (block[:, :8], False),
        (block[:1, :8], False),
        (block.copy(), False),
        (longer, False),
    ]:
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P())
        sent = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        assert sent.is_pinned == is_pinned


@pytest.mark.subprocess
@pytest.mark.skipif(sys.platform != "linux", reason="The stand-in reads /proc.")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("control", [False, True])
def test_pinned_memory_stays_the_same_memory_across_a_fork(client, monkeypatch, control):
    if control:
        monkeypatch.setattr(buffers.mmap, "ACCESS_WRITE", buffers.mmap.ACCESS_COPY)
    batches = map(Stage().place, refilled(12))
    transfers = list(itertools.islice(batches, 4))
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    transfers += batches
    assert wrong_batches(transfers) == (8 if control else 0)


@pytest.mark.cpu_backend
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_on_cpu_a_buffer_is_the_batch_so_a_forked_child_gets_its_own():
    assert is_copied_on_write(Stage().memory.empty((MB,), np.uint8).ctypes.data)


def test_a_forked_child_takes_none_of_its_parents_spares(client, monkeypatch):
    ours = buffers.spares_for(client)
    assert buffers.spares_for(client) is ours
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert buffers.spares_for(client) is not ours


def test_new_keys_and_shapes_neither_pin_for_each_batch_nor_pass_the_bound(client):
    stage = Stage()
    for i in range(60):
        assert stage.place({f"key{i}": np.zeros(MB + 4000 * i, np.uint8)})[f"key{i}"].is_pinned
        assert sum(client.pinned.values()) <= 5 * MB
    assert client.pins <= 5


def test_a_foreign_buffer_is_pinned_and_sent_in_place_only_if_it_is_private(client):
    block = buffers.new_buffer(MB, is_shared=True).lend()
    assert Stage().place(block).address != block.ctypes.data
    sent = Stage(private=True).place(block[64:1000])
    assert sent.is_pinned and sent.address == block.ctypes.data + 64


ROWS = np.arange(8 * MB // 4, dtype=np.int32).reshape(8, -1)
ORDER = np.array([5, 0, 7, -1])
TINY = ROWS.reshape(-1, 64)[:4096]
WRITERS = {
    "collate": (lambda m: collate_into(Collate(), list(ROWS), m), ROWS),
    "collate small rows": (lambda m: collate_into(Collate(), list(TINY), m), TINY),
    "Pad": (lambda m: collate_into(Collate({0: Pad()}), [{0: x} for x in ROWS], m)[0], ROWS),
    "Concat": (lambda m: collate_into(Collate({0: "concat"}), [{0: ROWS}], m)[0], ROWS),
    "gather": (lambda m: gather(ArrayDataset(ROWS), ORDER, m), ROWS[ORDER]),
    "strided gather": (lambda m: gather(ArrayDataset(ROWS[:, ::2]), ORDER, m), ROWS[ORDER, ::2]),
    "pad": (lambda m: pad_into(ROWS[:3], [4], None, "edge", m)[0], ROWS[[0, 1, 2, 2]]),
    "stack": (lambda m: stack_batches(list(ROWS), 8, (), True, m), ROWS),
}


@pytest.mark.parametrize(("write", "expected"), WRITERS.values(), ids=WRITERS)
def test_the_librarys_batches_are_written_once_where_the_bus_reads_them(client, write, expected):
    stage = Stage()
    tracemalloc.start()  # It sees NumPy's memory, and not the buffers.
    batch = write(stage.memory)
    sent = stage.place(batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sent.is_pinned and sent.address == batch.ctypes.data and client.pins == 1
    assert peak < 0.9 * expected.nbytes
    np.testing.assert_array_equal(sent.finish(), expected)


def test_a_private_batch_is_still_narrowed_and_checked(monkeypatch):
    place = Stage(private=True).place
    assert place(np.ones(MB)).dtype == np.float32
    with pytest.raises(ValueError, match="would wrap"):
        place(np.full(MB, 2**31))
    monkeypatch.setattr(transfer, "copy_into", None)
    assert place(np.ones(MB, np.float32)).shape == (MB,)
