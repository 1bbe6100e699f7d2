import gc
import itertools
import threading
import tracemalloc
import weakref

import chex
import jax
import numpy as np
import pytest

import prefetch
from prefetch import ArrayDataset, DataLoader, Pipeline, prefetch_to_device
from prefetch._memory import buffers
from tests import support
from tests.devices.support import P
from tests.recording_client import RecordingClient, count_copies
from tests.support import DEVICES

MB = 2**20
DEVICE = jax.devices()[0]
ROWS = np.repeat(np.arange(24, dtype=np.uint8), MB).reshape(24, MB)


@pytest.fixture
def made(monkeypatch):
    """A weak reference to each buffer that is made."""
    references = []
    initialise = buffers.Buffer.__init__

    def recording(buffer, mapping, **options):
        initialise(buffer, mapping, **options)
        references.append(weakref.ref(buffer))

    monkeypatch.setattr(buffers.Buffer, "__init__", recording)
    return references


def shuffled(workers):
    return DataLoader(ArrayDataset(ROWS), 2, shuffle=True, num_workers=workers)


CHAINS = {
    "gather": lambda: shuffled(0),
    "gather on workers": lambda: shuffled(2),
    "gather, shard and buffer": lambda: shuffled(2).prefetch(2).repeat(2).take(15).shard(1),
    "collate on workers": lambda: DataLoader(list(ROWS), 2, num_workers=2),
    "batch": lambda: Pipeline(list(ROWS)).batch(2),
    "pad": lambda: Pipeline(list(ROWS[:, None])).pad_and_mask(2),
    "stack": lambda: Pipeline(list(ROWS)).stack(2),
    "batch and stack": lambda: Pipeline(list(ROWS)).batch(2).stack(3),
    "gather and stack": lambda: shuffled(0).repeat(2).stack(8).shard(1, axis=1),
    "gather on workers and stack": lambda: shuffled(2).shard(1).prefetch(2).stack(3),
    "collate on workers and stack": lambda: DataLoader(list(ROWS), 2, num_workers="auto").stack(2),
    "generator": lambda: Pipeline(lambda: iter(ROWS.reshape(12, 2, MB))),
}


def send(pipeline, monkeypatch):
    """The transfers, and the most bytes that NumPy held during any. The buffers do not count."""
    put = jax.make_array_from_callback
    only_numpy = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    held = []

    def measuring(*args):
        traces = tracemalloc.take_snapshot().filter_traces(only_numpy).traces
        held.append(sum(trace.size for trace in traces))
        return put(*args)

    monkeypatch.setattr(jax, "make_array_from_callback", measuring)
    tracemalloc.start()
    try:
        batches = list(pipeline.prefetch_to_device(sharding=DEVICE))
    finally:
        tracemalloc.stop()
    return [jax.tree.leaves(batch)[0] for batch in batches], max(held)


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_an_example_is_copied_once_between_the_dataset_and_the_bus(chain, monkeypatch):
    expected = [jax.tree.leaves(batch)[0].max(-1).tolist() for batch in chain()]
    client = RecordingClient(monkeypatch)
    sent, held = send(chain(), monkeypatch)
    # No transfer has ended, so each copy of a batch has a buffer of its own.
    assert held < MB and all(transfer.is_pinned for transfer in sent)
    assert len(sent) <= client.pins < 2 * len(sent)  # `take` drops a few that were read ahead.
    assert [transfer.finish().max(-1).tolist() for transfer in sent] == expected
    assert client.violations == []


def test_control_a_function_before_the_device_stage_costs_a_second_copy(monkeypatch):
    RecordingClient(monkeypatch)
    _, held = send(shuffled(0).map(lambda batch: batch), monkeypatch)
    assert held >= 2 * MB


def pairs(**options):
    return DataLoader([{"x": row, "y": 99 - row} for row in ROWS], 2, **options)


def fails_on_2_and_3(example, _):
    if example["x"][0] in (2, 3):
        raise support.Boom
    return example


STACKS = {
    "fields of one shape": lambda: pairs(num_workers=3).stack(3),
    "a short last group": lambda: pairs(pad_last=True).stack(5),
    "a skipped batch": lambda: pairs(transform=fails_on_2_and_3, max_errors=2).take(9).stack(3),
    "batches read and dropped": lambda: pairs(num_workers=2).take(3).repeat(2).stack(2),
    "padded in between": lambda: pairs().pad_and_mask(3).stack(2),
    "stacks of stacks": lambda: pairs().stack(2).stack(3),
    "stacks of one": lambda: pairs().stack(1),
}


@pytest.mark.parametrize("chain", STACKS.values(), ids=STACKS)
def test_batches_made_in_their_place_in_a_stack_arrive_as_they_would_otherwise(chain):
    placed = list(chain().prefetch_to_device(sharding=DEVICE))
    expected = list(chain())
    assert jax.tree.structure(placed) == jax.tree.structure(expected)
    assert all(map(np.array_equal, jax.tree.leaves(placed), jax.tree.leaves(expected)))


@pytest.mark.subprocess
def test_what_worker_processes_write_is_pinned_and_sent_in_place(monkeypatch):
    client = RecordingClient(monkeypatch)
    copied = count_copies(monkeypatch)
    loader = DataLoader(
        range(16), 2, num_workers=1, processes=True, transform=lambda i, _: np.full(2**20, i, "u1")
    )
    sent = list(loader.prefetch_to_device(sharding=DEVICE))
    assert client.restaged == 0
    assert sum(copied) <= 4 * 2 * MB  # The first show how large a batch is.
    assert [i for transfer in sent for i in transfer.finish().max(-1)] == list(range(16))
    assert client.violations == []


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
@pytest.mark.parametrize("seen_by", ["map", "filter", "the loop"])
def test_a_batch_that_is_kept_never_changes(chain, seen_by):
    kept = []
    turn = itertools.count()

    def keep(batch):
        if next(turn) % 3 == 0:
            kept.append(jax.tree.leaves(batch)[0])
        return True if seen_by == "filter" else batch

    pipeline = chain() if seen_by == "the loop" else getattr(chain(), seen_by)(keep)
    for batch in pipeline.prefetch_to_device(sharding=DEVICE):
        if seen_by == "the loop":
            keep(batch)
    expected = [jax.tree.leaves(batch)[0] for batch in chain()][::3]
    assert len(kept) == len(expected) and all(map(np.array_equal, kept, expected))


def test_a_batch_that_a_collator_keeps_is_neither_changed_nor_shared():
    kept = []

    def collate(examples):
        kept.append(np.stack(examples))
        return kept[-1]

    placed = list(DataLoader(ROWS, 8, collate_fn=collate).prefetch_to_device(sharding=DEVICE))
    assert np.array_equal(np.concatenate(kept), ROWS)
    for batch in kept:
        batch[...] = 0
    assert np.array_equal(np.concatenate(placed), ROWS)


@pytest.mark.parametrize("size", [0, 2])
def test_a_new_key_in_each_batch_leaks_nothing(size, made, monkeypatch):
    monkeypatch.setenv("PREFETCH_PIN", "0")  # Or any live pipeline would keep the buffers.
    batches = ({f"key{i}": ROWS[0]} for i in range(60))
    for batch in prefetch_to_device(batches, size, sharding=DEVICE):
        jax.block_until_ready(batch)
        gc.collect(0)  # JAX lets go of host memory at a collection, or at its next call.
    assert 0 < len(made) < 20
    del batch

    def all_freed():
        gc.collect(0)
        return not any(reference() for reference in made)

    support.wait_until(all_freed)


@pytest.mark.parametrize(
    "wrap", [prefetch_to_device, lambda x, **k: Pipeline(x).prefetch_to_device(**k)]
)
def test_copy_false_sends_the_sources_own_memory(wrap, monkeypatch):
    RecordingClient(monkeypatch)
    for batch in (ROWS[0], ROWS[0, :8]):
        (sent,) = wrap([batch], sharding=DEVICE, copy=False)
        (copied,) = wrap([batch], sharding=DEVICE)
        assert sent.address == batch.ctypes.data != copied.address


def test_a_step_that_donates_its_batch_leaves_an_uncopied_source_alone():
    source = support.aligned((256, 256))
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    outputs = [step(x) for x in prefetch_to_device([source] * 3, sharding=DEVICE, copy=False)]
    assert all((np.asarray(output) == 1).all() for output in outputs) and not source.any()


def test_placing_on_demand_keeps_its_dtype_when_the_setting_ends():
    with jax.enable_x64(True):
        stream = prefetch_to_device([np.ones(DEVICES)] * 2, size=0)
        assert next(stream).dtype == np.float64
    assert next(stream).dtype == np.float64


def batches():
    for start in range(0, 37, 16):
        yield {"x": np.arange(start, min(start + 16, 37), dtype=np.float32)}


def test_pmap_counts_every_example_once_with_one_trace_and_no_transfer():
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def body(batch):
        total = jax.lax.psum((batch["x"] * batch["mask"]).sum(), "i")
        return jax.tree.map(lambda x: x + 1, batch), total

    step, totals = jax.pmap(body, "i", donate_argnums=0), []
    for batch in Pipeline(batches).pad_and_mask(16, fill=7).shard().prefetch_to_device():
        with jax.transfer_guard("disallow_explicit"):
            totals.append(step(batch)[1])
        assert batch["x"].is_deleted()
    assert np.sum(totals, axis=0).tolist() == [sum(range(37))] * DEVICES
    with jax.transfer_guard("disallow_explicit"), pytest.raises(Exception, match="transfer"):
        jax.pmap(abs)(np.ones(DEVICES))  # The guard can fail.


@pytest.mark.parametrize("explicit", [False, True])
def test_jit_on_a_mesh_takes_the_batches_with_no_transfer(explicit):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    step = jax.jit(lambda batch: (batch["x"] * batch["mask"]).sum())
    pipeline = Pipeline(batches).pad_and_mask(16).prefetch_to_device(sharding=P("data"))
    with jax.set_mesh(jax.make_mesh((DEVICES,), ("data",), (kind,))):
        with jax.transfer_guard("disallow_explicit"):
            totals = [step(batch) for batch in pipeline]
    assert sum(map(float, totals)) == sum(range(37))


@pytest.mark.parametrize("size", [0, 1, 2])
def test_the_transfer_is_made_ahead_on_the_background_thread(size, monkeypatch):
    threads, make = [], jax.make_array_from_callback

    def recording(*args):
        threads.append(threading.current_thread())
        return make(*args)

    monkeypatch.setattr(jax, "make_array_from_callback", recording)
    source = [np.ones(DEVICES)] * 9
    with (
        prefetch.double_buffer(source) if size == 1 else prefetch_to_device(source, size) as stream
    ):
        next(stream)
        if size:
            support.wait_until_full(stream)
        assert len(threads) == 1 + size
        assert (threading.current_thread() in threads) == (size == 0)
        assert bool(support.our_threads()) == (size > 0)


def test_double_buffer_on_gpu(monkeypatch):
    source = [np.ones(DEVICES)]
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert prefetch.double_buffer_on_gpu(source) is source
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert isinstance(next(prefetch.double_buffer_on_gpu(source)), jax.Array)


def test_the_device_stage_keeps_no_more_than_the_batch_in_use_and_those_ahead():
    def live():
        return sum(array.shape == (DEVICES, 77) for array in jax.live_arrays())

    with prefetch_to_device([np.ones((DEVICES, 77))] * 99, 2) as stream:
        for _ in range(9):
            next(stream)
            support.wait_until_full(stream)
            assert live() <= 3
    assert live() == 0
