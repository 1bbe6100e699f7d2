import itertools

import pytest

from prefetch import DataLoader, Hosts, Pipeline, py_prefetch
from tests.support import read


@pytest.mark.parametrize("rebuilt", [False, True])
def test_one_chain_never_makes_another_deliver_an_epoch_twice(rebuilt):
    root = Pipeline.per_epoch(lambda epoch: [epoch])
    train, valid, seen = root.map(abs), root.map(abs).prefetch(), []
    for _ in range(4):
        seen += (root.map(abs) if rebuilt else train).prefetch()
        assert list(valid.iterate(epoch=0)) == [0]
    assert seen == [0, 1, 2, 3]
    assert list(train.iterate(epoch=1)) + list(train) == [1, 2]


def loaders(**options):
    return [DataLoader(range(9 * i, 9 * i + 8), None, True, seed=i, **options) for i in range(2)]


def test_set_epoch_on_the_loaders_of_a_mix_is_followed():
    a, b = loaders()
    mixed = Pipeline.mix([a, b], stop="all")
    a.set_epoch(5), b.set_epoch(5)
    assert list(mixed) == list(Pipeline.mix(loaders(), stop="all").iterate(epoch=5))
    a.set_epoch(2)
    stream = iter(mixed.shuffle(1))
    start, got = stream.state(), read(stream, 3)
    rest = Pipeline.mix(loaders(), stop="all").shuffle(1).iterate(stream.state())
    got += rest
    assert got == list(Pipeline.mix(loaders(), stop="all").shuffle(1).iterate(start))
    assert [x for x in got if x < 9] == list(loaders()[0].iterate(epoch=2))
    assert [x for x in got if x >= 9] == list(loaders()[1].iterate(epoch=6))


def test_set_epoch_on_its_loaders_names_the_epoch_of_a_mix_on_several_hosts():
    loader = DataLoader(range(8), 2, True, hosts=Hosts(0, 2))
    zipped = Pipeline.zip([loader])
    for epoch in (0, 4):
        loader.set_epoch(epoch)
        assert [batch for (batch,) in read(zipped)] == read(loader.iterate(epoch=epoch))


def test_a_stream_knows_the_epoch_of_its_last_item():
    stream = Pipeline([1, 2]).repeat().prefetch(50).iterate(epoch=3)
    assert [stream.epoch] + [next(stream) and stream.epoch for _ in range(5)] == [3, 3, 3, 4, 4, 5]


def test_each_run_is_the_next_epoch_and_chains_share_the_count():
    def root():
        return Pipeline(range(20)).shuffle(20)

    epochs = [list(root().iterate(epoch=epoch)) for epoch in range(9)]
    assert len(set(map(tuple, epochs))) == 9
    pipeline = root()
    assert list(pipeline) == epochs[0]
    assert list(pipeline.prefetch()) == epochs[1]
    assert list(pipeline.repeat(2)) == epochs[2] + epochs[3]
    assert list(py_prefetch(pipeline)) == epochs[4]
    # The buffer reads several epochs ahead, which must not count.
    assert list(pipeline.repeat().prefetch(100).take(21)) == epochs[5] + epochs[6][:1]
    assert list(pipeline) == epochs[7]
    assert list(pipeline.iterate(epoch=1)) == epochs[1]
    assert list(pipeline) == epochs[2]
    assert list(root().repeat(2).repeat(2)) == list(itertools.chain(*epochs[:4]))
