"""Other libraries' states, epochs, decoders and serialisers."""

import io
import itertools
import json

import datasets
import grain
import numpy as np
import pytest
from flax import serialization
from PIL import Image
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from prefetch import DataLoader, Pipeline
from tests.support import read
from tests.test_replay import run_for

N = 900


@pytest.fixture(scope="module")
def stream_of(tmp_path_factory):
    """Makes a streaming dataset over three files."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(3):
        lines = (json.dumps({"i": i}) for i in range(shard * 300, shard * 300 + 300))
        (folder / f"{shard}.jsonl").write_text("\n".join(lines))
    files = sorted(map(str, folder.glob("*.jsonl")))
    return lambda: datasets.Dataset.from_json(files, streaming=True, cache_dir=str(folder))


class Counted:
    reads = 0

    def __len__(self):
        return N

    def __getitem__(self, i):
        Counted.reads += 1
        return {"i": i}


def count(example):
    Counted.reads += 1
    return example


def counted():
    return ({"i": i} for i in range(N))


SOURCES = {
    "datasets": lambda stream_of: stream_of().map(count),
    "datasets from a generator": lambda _: datasets.IterableDataset.from_generator(counted),
    "datasets joined": lambda stream_of: datasets.concatenate_datasets(
        [stream_of().take(N // 2), stream_of().take(N).skip(N // 2)]
    ),
    "grain": lambda _: (
        grain.MapDataset.source(Counted()).shuffle(1).to_iter_dataset(grain.ReadOptions(0, 0))
    ),
    "torchdata": lambda _: StatefulDataLoader(Counted(), batch_size=None),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_own_state_resumes_at_the_callers_position(make, stream_of):
    def build():
        return Pipeline(make(stream_of), own_state=True).repeat(2).prefetch(100)

    expected = read(build())
    assert sorted(example["i"] for example in expected) == sorted([*range(N)] * 2)
    for position in (1, 257, 800, N, N + 600):
        head, state = run_for(build(), position)
        resumed = build()
        Counted.reads = 0
        assert head + read(resumed.iterate(state)) == expected
        assert Counted.reads <= 2 * N - position + 256
        assert read(resumed.iterate(epoch=0)) == expected  # The loaded state has not stuck.


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("reader", ["the program", "a short run", "a run in step"])
def test_another_reader_of_the_source_does_not_move_the_saved_position(make, stream_of, reader):
    source = make(stream_of)
    pipeline = Pipeline(source, own_state=True)
    stream = iter(pipeline)
    read(stream, 100)
    other = iter(source) if reader == "the program" else pipeline.iterate(epoch=0)
    next(other)
    for _ in range(500):
        next(stream)
        if reader == "a run in step":
            next(other)
    for each in (stream, other) if reader == "a run in step" else (stream,):
        resumed = Pipeline(make(stream_of), own_state=True).iterate(each.state())
        assert read(resumed) == read(each)


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_run_beside_a_resumed_one_starts_from_the_beginning(make, stream_of):
    pipeline = Pipeline(make(stream_of), own_state=True)
    head, state = run_for(pipeline, 300)
    resumed = pipeline.iterate(state)
    following = read(resumed, 1)
    assert read(pipeline.iterate(epoch=0)) == head + following + read(resumed)


@pytest.mark.parametrize("in_factory", [False, True])
def test_own_state_does_not_excuse_a_random_sampler_of_torchs(in_factory):
    loader = StatefulDataLoader(Counted(), sampler=data.RandomSampler(range(N)))
    stream = iter(Pipeline((lambda: loader) if in_factory else loader, own_state=True))
    next(stream)
    with pytest.raises(ValueError, match="RandomSampler draws from a generator"):
        stream.state()


def test_the_shuffle_buffer_of_a_streaming_dataset_is_not_in_its_state(stream_of):
    """The manual says so. If this fails, the library has become exact, and that can go."""

    def build(own_state):
        return Pipeline(stream_of().shuffle(seed=0, buffer_size=50), own_state=own_state)

    head, state = run_for(build(True), 400)
    assert len({example["i"] for example in head + read(build(True).iterate(state))}) < N
    head, state = run_for(build(False), 400)
    assert head + read(build(False).iterate(state)) == read(build(False))


def test_the_state_of_a_shuffled_torchdata_loader_is_refused():
    stream = iter(Pipeline(StatefulDataLoader(Counted(), shuffle=True), own_state=True))
    next(stream)
    with pytest.raises(ValueError, match="JSON cannot hold.*of type Tensor"):
        stream.state()


def test_the_shuffle_buffer_of_a_grain_dataset_is_exact():
    def build():
        examples = grain.MapDataset.range(N).to_iter_dataset(grain.ReadOptions(0, 0))
        shuffled = grain.experimental.WindowShuffleIterDataset(examples, window_size=50, seed=0)
        return Pipeline(shuffled, own_state=True)

    head, state = run_for(build(), 410)
    assert head + read(build().iterate(state)) == read(build())


def distributed():
    return data.DistributedSampler(range(20), num_replicas=1, rank=0)


WITH_EPOCHS = {
    "stream": (lambda stream_of: stream_of().take(20).shuffle(seed=0), Pipeline),
    "sampler": (lambda _: distributed(), lambda x: DataLoader(range(20), None, sampler=x)),
    "batch sampler": (
        lambda _: distributed(),
        lambda x: DataLoader(
            range(20), batch_sampler=data.BatchSampler(x, 1, False), collate_fn=sum
        ),
    ),
    "torch's loader": (
        lambda _: distributed(),
        lambda x: Pipeline(data.DataLoader(range(20), None, sampler=x)),
    ),
}


@pytest.mark.parametrize(("make", "use"), WITH_EPOCHS.values(), ids=WITH_EPOCHS)
def test_set_epoch_is_reached_by_repeat_and_by_a_resume(make, use, stream_of):
    def order(epoch):
        thing = make(stream_of)
        thing.set_epoch(epoch)
        return list(thing)

    expected = [*itertools.chain(order(0), order(1), order(2))]
    assert order(0) != order(1)
    head, state = run_for(use(make(stream_of)).repeat(3), 25)
    assert head + read(use(make(stream_of)).repeat(3).iterate(state)) == expected
    thing = make(stream_of)
    pipeline = use(thing)
    for epoch in (4, 0, 0):
        thing.set_epoch(epoch)
        assert read(pipeline) == order(epoch)


@pytest.mark.parametrize("wrap", [json.dumps, lambda state: state], ids=["text", "dict"])
def test_a_state_survives_flaxs_serialisation(wrap):
    pipeline = Pipeline.mix([Pipeline(range(9)), Pipeline("abc")], stop="all").shuffle(4)
    stream = iter(pipeline)
    next(stream)
    saved = serialization.to_bytes({"params": np.ones(2), "input": wrap(stream.state())})
    assert list(pipeline.iterate(serialization.msgpack_restore(saved)["input"])) == list(stream)


class Jpegs:
    """Record 2 is cut short, which shows only when its pixels are asked for."""

    def __len__(self):
        return 4

    def __getitem__(self, i):
        pixels = np.random.default_rng(i).integers(0, 255, (64, 64, 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        return {"i": i, "image": Image.open(io.BytesIO(file.getvalue()[: 900 if i == 2 else None]))}


def test_a_transform_that_draws_on_an_image_leaves_the_datasets_own():
    def brighten(image, _):
        image.putpixel((0, 0), image.getpixel((0, 0)) + 1)
        return image

    loader = DataLoader([Image.new("L", (1, 1))], transform=brighten)
    assert [batch.item() for batch in loader.repeat(3)] == [1, 1, 1]


def by_hand(examples):
    return {key: np.stack([np.asarray(each[key]) for each in examples]) for key in examples[0]}


@pytest.mark.parametrize("collate_fn", [None, by_hand])
@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_skips_a_truncated_jpeg(collate_fn, workers):
    (batch,) = DataLoader(Jpegs(), 4, num_workers=workers, collate_fn=collate_fn, max_errors=1)
    assert batch["i"].tolist() == [0, 1, 3] and batch["image"].shape == (3, 64, 64, 3)
