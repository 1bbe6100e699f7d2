import functools
import itertools
import sys
import traceback

import numpy as np
import pytest

import prefetch
from prefetch import ArrayDataset, DataLoader, Pipeline, prefetch_to_device, py_prefetch
from prefetch._state.cursor import Position
from tests import support
from tests.loader.support import Records
from tests.runtime.support import fail, loader, state_after
from tests.stages.support import run_for
from tests.support import DEVICES, Boom, Tracked, read


class Failing:
    def __init__(self, error):
        self.error = error

    def __call__(self):
        fail(self.error)


@pytest.mark.parametrize("factory", [Failing, lambda error: functools.partial(fail, error)])
def test_an_error_in_any_kind_of_factory_arrives_with_its_frames(factory):
    error = Boom()
    stream = prefetch_to_device(py_prefetch(factory(error)))
    with pytest.raises(Boom) as caught:
        next(stream)
    assert caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


def test_a_generator_that_the_caller_holds_can_be_read_on():
    source = Tracked(20)
    generator = source()
    with py_prefetch(generator, 3) as stream:
        assert next(stream) == 0
        support.wait_until_full(stream)
    assert source.finished == 0
    assert next(generator) == 4
    assert list(py_prefetch(generator)) == [1, 2, 3, *range(5, 20)]


HOLDERS = {
    "factory": py_prefetch,
    "generator": lambda f: py_prefetch(f()),
    "sampler": lambda f: iter(DataLoader(range(9), sampler=f).prefetch()),
}


@pytest.mark.parametrize("build", HOLDERS.values(), ids=HOLDERS)
def test_a_generator_is_closed_on_its_thread_while_another_looks_at_its_stack(build, gate):
    """As the message of a timeout does, or a profiler."""
    source = Tracked(9, make=gate.block)
    stream = build(source).start()
    gate.wait_until_reached()
    (thread,) = source.threads
    stack = list(traceback.walk_stack(sys._current_frames()[thread.ident]))
    del stream
    gate.open()
    support.assert_threads_end()
    assert source.finished == 1
    assert source.threads == {thread}
    del stack


def test_an_error_in_closing_a_generator_is_logged(caplog):
    def source():
        try:
            yield from itertools.count()
        finally:
            raise Boom("in finally")

    with iter(Pipeline(source).map(abs).prefetch()) as stream:
        next(stream)
    support.assert_threads_end()
    assert "in finally" in caplog.text


def test_a_length_is_checked_at_the_end():
    assert len(Pipeline(Tracked(5), length=5).batch(2)) == 3
    _, state = run_for(Pipeline(Tracked(5), length=5), 3)
    assert list(Pipeline(Tracked(5), length=5).iterate(state)) == [3, 4]
    for length, message in ((4, "more items than length=4"), (6, "after 5 items, but length=6")):
        with pytest.raises(ValueError, match=message):
            list(Pipeline(Tracked(5), length=length))
    with pytest.raises(ValueError, match="has 2 items, but length=3"):
        iter(Pipeline([1, 2], length=3))


def test_a_source_that_is_read_by_index_jumps_and_hides_no_index_error():
    with pytest.raises(IndexError, match="bad record"):
        list(Pipeline(Records(1000, {37}, IndexError)))
    dataset = ArrayDataset(np.arange(9))
    assert read(Pipeline(dataset).iterate(run_for(Pipeline(dataset), 7)[1])) == [7, 8]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_short_sources_give_every_item_and_end(size):
    for n in (0, 1, size, size + 1):
        batches = [np.full(DEVICES, i) for i in range(n)]
        for source in (batches, batches.__iter__, iter(batches), map(abs, batches)):
            assert read(py_prefetch(source, size)) == read(batches)
        assert read(prefetch_to_device(batches, size)) == read(batches)
        assert read(prefetch.double_buffer(iter(batches))) == read(batches)


@pytest.mark.parametrize("make", [lambda: (x for x in [1, 2]), lambda: iter([1, 2])])
@pytest.mark.parametrize("in_factory", [False, True])
def test_a_second_pass_over_an_iterator_is_an_error(make, in_factory):
    iterator = make()
    stream = iter(Pipeline((lambda: iterator) if in_factory else iterator).repeat(2))
    assert read(stream, 2) == [1, 2]
    with pytest.raises(RuntimeError, match="fresh one in a factory"):
        next(stream)
    assert list(Pipeline(make).repeat(3)) == [1, 2] * 3


def test_a_held_pipeline_does_not_keep_a_generator_alive():
    source = Tracked(99)
    pipeline = Pipeline(lambda: map(abs, source())).prefetch()
    with iter(pipeline) as stream:
        next(stream)
    assert source.finished == 1


def test_indexed_data_resumes_without_reading_what_was_delivered():
    dataset = Records(10)
    state = state_after(DataLoader(dataset, 3, True), 2)
    delivered, dataset.reads = dataset.reads, []
    list(DataLoader(dataset, 3, True, num_workers=2, processes=False).iterate(state))
    assert sorted(delivered + dataset.reads) == list(range(10))


@pytest.mark.parametrize(
    "pipeline", [DataLoader(range(10**12), None), Pipeline(range(10**12))], ids=repr
)
def test_resume_far_in_takes_no_replay(pipeline):
    state = iter(pipeline)._checkpointer.save(Position((0, 10**12 - 2)))
    assert list(pipeline.iterate(state)) == [10**12 - 2, 10**12 - 1]


def test_a_factory_is_replayed_without_the_later_stages():
    seen = []
    pipeline = Pipeline(Tracked(6)).map(lambda x: seen.append(x) or x).batch(2)
    state = state_after(pipeline, 2)
    seen.clear()
    assert read(pipeline.iterate(state)) == [seen] == [[4, 5]]


@pytest.mark.parametrize("hold", [lambda p: p, lambda p: p.shuffle(50), lambda p: p.repeat()])
def test_a_source_that_now_ends_early_is_an_error(hold):
    state = state_after(hold(Pipeline(Tracked(9))), 6)
    with pytest.raises(ValueError, match="now ends after 5"):
        next(hold(Pipeline(Tracked(5))).iterate(state))


class Rewinding:
    def __iter__(self):
        self.left = iter(range(12))
        return self

    def __next__(self):
        return next(self.left)


@pytest.mark.parametrize("build", [Pipeline, lambda data: DataLoader(data, None, num_workers=2)])
def test_an_iterator_whose_iter_rewinds_it_repeats_and_resumes(build):
    for position in (3, 10, 17):
        state = state_after(build(Rewinding()).repeat(2), position)
        assert list(build(Rewinding()).repeat(2).iterate(state)) == ([*range(12)] * 2)[position:]


def test_an_iterator_whose_iter_does_something_else_is_still_one_shot():
    class Starting(Rewinding):
        def __iter__(self):
            self.left = getattr(self, "left", None) or iter(range(12))
            return self

    with pytest.raises(RuntimeError, match="one-shot iterator"):
        list(Pipeline(Starting()).repeat(2))


def test_an_indexed_dataset_that_can_be_called_is_no_factory():
    class Callable(list):
        __call__ = abs

    assert list(Pipeline(Callable([1, 2]))) == [1, 2]


def test_a_factory_that_returns_a_used_loader_cannot_be_resumed():
    shared = loader()
    state = state_after(Pipeline(lambda: shared), 2)
    with pytest.raises(ValueError, match="epochs of its own"):
        state_after(Pipeline(lambda: shared), 2)
    with pytest.raises(ValueError, match="epochs of its own"):
        next(Pipeline(lambda: shared).iterate(state))
    assert read(Pipeline(loader).iterate(state)) == read(loader())[2:]
