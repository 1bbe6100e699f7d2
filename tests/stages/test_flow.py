import itertools
import threading

import numpy as np
import pytest

from prefetch import DataLoader, Hosts, Pipeline, py_prefetch
from tests import support
from tests.loader.support import Records
from tests.stages.support import arrivals, holders, run_for
from tests.support import Tracked, read


def test_repeat_goes_on_after_a_pass_that_a_filter_has_emptied():
    late = Pipeline.per_epoch(lambda epoch: [epoch]).filter(lambda epoch: epoch % 100 == 99)
    assert list(late.repeat(300).iterate(epoch=0)) == [99, 199, 299]
    assert list(late.repeat().take(2).iterate(epoch=0)) == [99, 199]
    passes = itertools.count()
    rare = Pipeline([1]).cache().filter(lambda _: next(passes) % 5 == 0)
    assert len(list(rare.repeat().take(9))) == 9
    assert list(Pipeline.per_epoch(range).repeat(3)) == [0, 0, 1]


def test_repeat_gives_up_on_data_that_never_comes():
    with pytest.raises(ValueError, match="none has reached repeat in 1000 epochs"):
        list(Pipeline([1]).batch(2, drop_last=True).map(abs, max_errors=1).repeat())
    assert list(Pipeline(list).repeat(10**12)) == list(Pipeline(iter([])).repeat(5)) == []


@pytest.mark.parametrize("stop", ["first", "all"])
@pytest.mark.parametrize("count", [None, 5])
def test_an_input_that_is_empty_under_repeat_does_not_end_a_mix_in_silence(stop, count):
    inputs = [Pipeline([1]).repeat(), Pipeline(Tracked(0)).repeat(count).map(abs).take(9)]
    with pytest.raises(ValueError, match="Input 1 of the mix is empty"):
        list(Pipeline.mix(inputs, stop=stop).take(50))


def test_start_reaches_buffers_anywhere_in_the_chain():
    source = Tracked(99)
    chain = Pipeline(source).prefetch(3).filter(bool).shuffle(2).repeat().take(50).batch(2)
    with iter(Pipeline.mix([chain])).start():
        support.wait_until(lambda: source.made == 3)


def test_the_factory_runs_on_the_named_thread():
    name = next(py_prefetch(lambda: [threading.current_thread().name], thread_name="input"))
    assert name == "input"


def test_take_reads_no_more_than_it_gives():
    for n in (0, 3):
        source = Tracked(9)
        assert list(Pipeline(source).take(n)) == list(range(n))
        assert source.made == n


def test_repeat():
    assert list(Pipeline([1, 2]).repeat(2)) == [1, 2, 1, 2]
    assert list(Pipeline([1, 2]).repeat(0)) == []
    assert list(Pipeline([1, 2]).repeat().take(5)) == [1, 2, 1, 2, 1]
    assert list(Pipeline([]).repeat()) == list(Pipeline([]).repeat(10**12)) == []
    passes = iter([[1], [], [3]])
    assert list(Pipeline(lambda: next(passes)).repeat(3)) == [1, 3]


def test_repeating_a_buffer_does_not_pile_up_threads():
    with iter(Pipeline(itertools.count).prefetch().take(1).repeat()) as stream:
        read(stream, 200)
        support.wait_until(lambda: len(support.our_threads()) <= 1)


GROWING = {
    "repeat": lambda n: Pipeline(range(30)).repeat(n),
    "take": lambda n: Pipeline(range(30)).repeat().take(30 * n),
    "mix": lambda n: Pipeline.mix(
        [Pipeline(range(5)).repeat(n), Pipeline(range(5, 30)).repeat(n)], stop="all"
    ),
}


@holders
@pytest.mark.parametrize("source", GROWING.values(), ids=GROWING)
def test_a_run_that_is_extended_gives_every_example_the_right_number_of_times(hold, source):
    total = len(read(hold(source(2))))
    for position in {total, total - 1, total - 3, total // 2}:
        head, state = run_for(hold(source(2)), position)
        rest = read(hold(source(3)).iterate(state))
        assert arrivals(head + rest) == dict.fromkeys(range(30), 3)
        for steps in (1, 4):
            middle, later = run_for(hold(source(3)), min(steps, len(rest)), state)
            assert middle + read(hold(source(3)).iterate(later)) == rest


def test_the_finished_run_of_the_manual_can_be_extended():
    def build(epochs):
        return Pipeline(range(5000)).repeat(epochs).shuffle(1000).batch(100)

    head, state = run_for(build(2), 100)
    assert np.bincount(np.ravel(head + read(build(3).iterate(state)))).tolist() == [3] * 5000


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_does_not_read_what_it_leaves_out_of_indexed_data(workers):
    dataset = Records(20)
    assert len(list(Pipeline(dataset).map(dict, workers=workers).skip(10).skip(7))) == 3
    assert len(list(DataLoader(dataset, 4, num_workers=workers, processes=False).skip(4))) == 1
    assert list(Pipeline(dataset).skip(99)) == list(DataLoader(dataset, 4).skip(99)) == []
    assert sorted(dataset.reads) == [16, 17, 17, 18, 18, 19, 19]
    assert list(Pipeline(range(10**15), length=10**15).skip(10**15 - 1)) == [10**15 - 1]


def test_skip_counts_the_items_that_reach_it():
    assert list(Pipeline([0, 1, 2, 4]).map(lambda x: 4 // x, max_errors=1).skip(1)) == [2, 1]
    assert list(Pipeline(range(9)).for_host(Hosts(1, 2)).skip(2)) == [5, 7]
    assert list(Pipeline(range(9)).skip(1).for_host(Hosts(1, 2))) == [2, 4, 6, 8]


class Growing(Records):
    def set_epoch(self, epoch):
        self.epoch, self.n = epoch, 5 + epoch


AFTER_REPEAT = {
    "nothing": lambda x: x,
    "map and buffer": lambda x: x.map(dict).prefetch(),
    "take": lambda x: x.take(9),
    "skip": lambda x: x.skip(3),
}


@pytest.mark.parametrize("then", AFTER_REPEAT.values(), ids=AFTER_REPEAT)
@pytest.mark.parametrize("kind", [Records, Growing])
def test_skip_jumps_over_the_epochs_of_a_repeat(kind, then):
    def chain(dataset):
        return then(DataLoader(dataset, 2, shuffle=True, seed=1).repeat(4))

    everything = read(chain(kind(5)))
    for n in range(len(everything) + 2):
        dataset = kind(5)
        assert read(chain(dataset).skip(n)) == everything[n:]
        assert dataset.reads == [i for batch in everything[n:] for i in batch["i"]]
    stream = iter(chain(kind(5)).skip(6))
    next(stream)
    assert read(chain(kind(5)).skip(6).iterate(stream.state())) == everything[7:] == read(stream)


def test_skip_jumps_over_thousands_of_epochs_and_ends_on_empty_data():
    assert next(iter(Pipeline(range(3)).repeat().skip(6001))) == 1
    assert list(Pipeline([]).repeat().skip(5)) == []


@pytest.mark.parametrize("pad_last", [False, True])
def test_take_and_skip_part_the_batches_of_a_loader_that_skips_errors(pad_last):
    loader = DataLoader(Records(12, bad={0, 1}), 2, max_errors=5, pad_last=pad_last).map(dict)
    assert read(loader.take(2)) + read(loader.skip(2)) == read(loader)
