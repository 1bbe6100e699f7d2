import jax
import numpy as np
import pytest

from prefetch._memory.buffers import buffer_of
from tests import light
from tests.light import Computed
from tests.processes.support import linux, loader
from tests.recording_client import RecordingClient


@pytest.mark.subprocess
def test_batches_lie_in_shared_memory_and_those_that_are_kept_never_change():
    batches = loader(Computed(400, light.image), 4)
    kept = list(batches)
    views = [batch["x"][1:, 5] for batch in batches]
    for batch in batches:
        batch["x"] += 1000
        assert buffer_of(batch["i"]) is None
    assert buffer_of(batch["x"]) is None  # The caller holds every buffer that it may.
    for i, (batch, view) in enumerate(zip(kept, views, strict=True)):
        assert np.array_equal(batch["x"][:, 7, 7], batch["i"])
        assert view[:, 0].tolist() == [4 * i + 1, 4 * i + 2, 4 * i + 3]
    del kept, views, view
    buffers = {buffer_of(batch["x"]) for batch in batches}
    assert None not in buffers and len(buffers) < 25
    placed = list(batches.prefetch_to_device(sharding=jax.devices()[0]))
    assert all(np.array_equal(batch["x"][:, 7, 7], batch["i"]) for batch in placed)


@pytest.mark.subprocess
@linux
@pytest.mark.parametrize("collate_fn", [None, np.stack])
def test_the_device_stage_pins_the_workers_memory_and_sends_from_there(monkeypatch, collate_fn):
    def shared_ranges():
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0] for line in maps if "memfd:prefetch" in line]
        return [range(*(int(end, 16) for end in span.split("-"))) for span in spans]

    client = RecordingClient(monkeypatch)
    batches = loader(Computed(240, lambda i: light.image(i, 300)["x"]), 4, collate_fn=collate_fn)
    stream = iter(batches.prefetch_to_device(sharding=jax.devices()[0]))
    transfers = [next(stream) for _ in range(45)]
    ranges = shared_ranges()
    stream.close()
    for each in transfers[4:]:  # The first tell it how large a batch is.
        assert each.is_pinned and any(each.address in span for span in ranges)
    assert [x for each in transfers for x in each.finish()[:, 9, 9]] == [*range(180)]
    assert client.pins < 25 and client.violations == []
