import datasets
import grain
import pytest
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from prefetch import Pipeline
from tests.integration.support import STREAMED, Counted
from tests.stages.support import run_for
from tests.support import read


def count(example):
    Counted.reads += 1
    return example


def counted():
    return ({"i": i} for i in range(STREAMED))


SOURCES = {
    "datasets": lambda stream_of: stream_of().map(count),
    "datasets from a generator": lambda _: datasets.IterableDataset.from_generator(counted),
    "datasets joined": lambda stream_of: datasets.concatenate_datasets(
        [stream_of().take(STREAMED // 2), stream_of().take(STREAMED).skip(STREAMED // 2)]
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
    assert sorted(example["i"] for example in expected) == sorted([*range(STREAMED)] * 2)
    for position in (1, 257, 800, STREAMED, STREAMED + 600):
        head, state = run_for(build(), position)
        resumed = build()
        Counted.reads = 0
        assert head + read(resumed.iterate(state)) == expected
        assert Counted.reads <= 2 * STREAMED - position + 257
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


def test_a_nodes_loader_that_is_saved_at_its_last_item_does_not_repeat_the_epoch():
    def build():
        return Pipeline(nodes.Loader(nodes.IterableWrapper(range(257))), own_state=True)

    assert list(build().iterate(run_for(build(), 257)[1])) == []


def test_the_state_of_a_shuffled_torchdata_loader_is_refused():
    stream = iter(Pipeline(StatefulDataLoader(Counted(), shuffle=True), own_state=True))
    next(stream)
    with pytest.raises(ValueError, match="JSON cannot hold.*of type Tensor"):
        stream.state()
