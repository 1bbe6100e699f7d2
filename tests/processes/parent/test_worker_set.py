import multiprocessing

import jax
import numpy as np
import pytest

from prefetch import Pipeline
from prefetch._memory import shared_files
from prefetch._memory.buffers import buffer_of
from tests import light, support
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


@pytest.mark.subprocess
def test_a_forked_child_and_its_parent_each_keep_their_own_batch():
    support.script("""
        import os, warnings, prefetch
        from tests import light
        warnings.simplefilter("ignore")
        stream = iter(prefetch.DataLoader(light.Computed(800, light.image), 4, processes=True))
        for _ in range(20):
            dropped, kept = next(stream)["x"], next(stream)["x"]
        expected = dropped.copy(), kept.copy()
        reading, writing = os.pipe()
        if os.fork() == 0:
            os.read(reading, 1)
            kept[:] = -1
            os._exit(int((dropped != expected[0]).any()))
        del dropped
        assert sum(1 for _ in stream) == 160
        os.write(writing, b"!")
        assert os.wait()[1] == 0 and (kept == expected[1]).all()
    """)


@pytest.mark.subprocess
def test_one_huge_item_does_not_make_every_buffer_huge(monkeypatch):
    class Counted(shared_files.FileBuffer):
        def __init__(self, size):
            sizes.append(size)
            super().__init__(size)

    sizes = []
    monkeypatch.setattr(shared_files, "FileBuffer", Counted)
    items = Pipeline(range(3000)).map(
        lambda i: np.zeros(2**26 if i == 500 else 2**15, np.uint8), workers=2, processes=True
    )
    assert sum(map(len, items)) == 2**26 + 2999 * 2**15
    assert 0 < sum(sizes) < 2**28


@pytest.mark.subprocess
@pytest.mark.parametrize(
    "make",
    [
        lambda context: context.Value("i"),
        lambda context: context.Array("d", 4),
        lambda context: context.Array("d", 4, lock=False),
        lambda context: context.Value("i", lock=False),
        lambda context: context.Lock(),
    ],
)
def test_what_only_multiprocessing_can_share_is_refused_with_what_works(make):
    dataset = Computed(1, abs)
    dataset.shared = make(multiprocessing.get_context("fork"))
    with pytest.raises(TypeError, match=r"^dataset.shared, a .*multiprocessing.Manager\(\)"):
        list(loader(dataset))
