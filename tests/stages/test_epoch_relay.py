import gc
import random

import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from tests import support
from tests.stages.support import Curriculum, Reseeded, Secretive, Shuffled, order, orders, run_for
from tests.support import read


class Indexed(Shuffled):
    __iter__ = None

    def __len__(self):
        return 6

    def __getitem__(self, i):
        return order(self.epoch)[i]


USERS = {
    "source": (Shuffled, lambda thing: Pipeline(thing).prefetch()),
    "secretive": (Secretive, Pipeline),
    "factory": (Shuffled, lambda thing: Pipeline(lambda: thing)),
    "sampler": (Shuffled, lambda thing: DataLoader(range(6), None, sampler=thing)),
    "iterable": (Shuffled, lambda thing: DataLoader(thing, None, num_workers=1)),
    "indexed": (Indexed, lambda thing: DataLoader(thing, None, num_workers=2)),
}
users = pytest.mark.parametrize(("kind", "use"), USERS.values(), ids=USERS)


@users
def test_repeat_and_a_named_epoch_reach_set_epoch(kind, use):
    pipeline = use(kind())
    assert list(pipeline.repeat(3)) == orders(0, 1, 2)
    assert list(pipeline) == orders(3)
    assert list(pipeline.iterate(epoch=7)) == orders(7)
    if isinstance(pipeline, DataLoader):
        pipeline.set_epoch(5)
        assert list(pipeline.repeat(2)) == orders(5, 6)


@users
@pytest.mark.parametrize("hold", [lambda p: p, lambda p: p.shuffle(5)])
@pytest.mark.parametrize("own_epoch", [None, 9])
def test_a_resume_reaches_set_epoch(kind, use, hold, own_epoch):
    def build(own_epoch):
        thing = kind()
        if own_epoch and kind is not Secretive:
            thing.set_epoch(own_epoch)
        return hold(use(thing).repeat(3))

    expected = list(build(own_epoch))
    for position in (1, 6, 8, 15):
        head, state = run_for(build(own_epoch), position)
        assert head + list(build(None).iterate(state)) == expected


@users
def test_a_program_that_calls_set_epoch_itself_keeps_its_orders(kind, use):
    thing = kind()
    pipeline = use(thing)
    assert run_for(pipeline, 1)[0] == order(0)[:1]  # As to initialise a model.
    for epoch in (0, 0, 1, 5, 5, 2):
        thing.set_epoch(epoch)
        assert list(pipeline) == order(epoch)


@users
def test_an_epoch_that_the_program_has_set_wins_over_repeat_and_a_named_one(kind, use):
    thing = kind()
    pipeline = use(thing)
    if kind is Secretive or "lambda" in repr(pipeline):
        list(pipeline)  # Only then is there something to compare it with.
    for epoch in (7, 7, 1, 2):
        thing.set_epoch(epoch)
        assert list(pipeline.repeat(2).iterate(epoch=3)) == orders(epoch, epoch)


@users
def test_a_loader_that_is_built_anew_for_each_epoch_still_reaches_it(kind, use):
    thing = kind()
    assert [x for epoch in range(4) for x in use(thing).iterate(epoch=epoch)] == orders(0, 1, 2, 3)


@users
@pytest.mark.parametrize("passes", [1, 2])
def test_a_resume_at_the_end_of_a_run_gives_the_run_that_would_have_come(kind, use, passes):
    pipeline = use(kind()).repeat(passes)
    stream = iter(pipeline)
    list(stream)
    resumed = use(kind()).repeat(passes)
    assert [*resumed.iterate(stream.state()), *resumed] == [*pipeline, *pipeline]


def test_an_object_with_slots_follows_new_pipelines_and_is_not_kept_for_good():
    freed = []

    class Slotted:
        __slots__ = ("epoch",)
        set_epoch, __iter__ = Shuffled.set_epoch, Shuffled.__iter__

        def __init__(self):
            self.epoch = 0

        def __del__(self):
            freed.append(self.epoch)

    thing = Slotted()
    assert [x for e in range(3) for x in Pipeline(thing).iterate(epoch=e)] == orders(0, 1, 2)
    del thing
    gc.collect()
    Pipeline(Slotted())
    assert freed == [2]


def loader_over(kind, thing, **options):
    if kind is Indexed:
        return DataLoader(thing, None, **options)
    return DataLoader(range(6), None, sampler=thing, **options)


kinds = pytest.mark.parametrize("kind", [Shuffled, Secretive, Indexed])


@kinds
@pytest.mark.parametrize("workers", [0, 2])
def test_the_last_caller_of_set_epoch_wins(kind, workers):
    thing = kind()
    loader = loader_over(kind, thing, num_workers=workers)
    for epoch in range(4):
        loader.set_epoch(epoch)
        thing.set_epoch(epoch // 2)
        stream = iter(loader)
        head = read(stream, 2)
        if kind is not Secretive:
            assert head + list(loader_over(kind, kind()).iterate(stream.state())) == order(
                epoch // 2
            )
        assert head + list(stream) == order(epoch // 2)
    thing.set_epoch(8)
    loader.set_epoch(8)
    assert list(loader) == order(8)
    thing.set_epoch(20)
    with pytest.warns(RuntimeWarning, match="replaces the epoch.*relay_epoch=False"):
        loader.set_epoch(9)
    assert list(loader.repeat(2)) == orders(9, 10)


def test_the_loaders_set_epoch_is_passed_on_once():
    calls = []
    dataset = Indexed()
    dataset.set_epoch = lambda epoch: calls.append(epoch) or setattr(dataset, "epoch", epoch)
    loader = DataLoader(dataset, 2)
    loader.set_epoch(3)
    assert calls == [3]
    list(loader)
    assert calls == [3]


@kinds
def test_relay_epoch_settles_it_either_way(kind):
    thing = kind()
    always = loader_over(kind, thing, relay_epoch=True)
    for epoch in range(3):
        thing.set_epoch(50)
        assert list(always) == order(epoch)
    never = loader_over(kind, kind(), relay_epoch=False)
    never.set_epoch(4)
    assert list(never.repeat(2)) == orders(0, 0)
    head, state = run_for(loader_over(kind, kind(), relay_epoch=True).repeat(2), 8)
    assert head + list(
        loader_over(kind, kind(), relay_epoch=True).repeat(2).iterate(state)
    ) == orders(0, 1)


def test_a_pipeline_takes_relay_epoch_for_its_first_source():
    always = Pipeline(Shuffled(), relay_epoch=True)
    assert [*always, *always] == orders(0, 1)
    assert list(Pipeline(Shuffled, relay_epoch=False).repeat(2).iterate(epoch=3)) == orders(0, 0)
    for wrap in (Pipeline, DataLoader):
        with pytest.raises(ValueError, match="relay_epoch are for a pipeline's first source"):
            wrap(always, relay_epoch=False)
        with pytest.raises(TypeError, match="relay_epoch must be True, False or None"):
            wrap([1], relay_epoch="yes")


def test_a_source_that_needs_set_epoch_before_any_read_is_told_the_route():
    class Unready(Reordered):
        epoch = 0

    with pytest.raises(AttributeError, match="does not call Unready.set_epoch.*relay_epoch=True"):
        list(Pipeline(Unready()))
    assert list(Pipeline(Unready(), relay_epoch=True)) == order(0)
    assert list(Pipeline(Unready()).repeat(2)) == orders(0, 1)


class Wrapper:
    def __init__(self):
        self.inner = Secretive()

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def __iter__(self):
        return iter(self.inner)


class Reordered:
    def set_epoch(self, epoch):
        self.order = order(epoch)

    def __iter__(self):
        return iter(self.order)


@pytest.mark.parametrize("kind", [Reseeded, Wrapper, Reordered])
def test_a_programs_own_epoch_is_seen_however_it_is_kept(kind):
    sampler = kind()
    loader = DataLoader(range(6), None, sampler=sampler)
    for epoch in range(3):
        sampler.set_epoch(100 + epoch)
        assert list(loader.iterate(epoch=epoch)) == order(100 + epoch)
    left_to_us = DataLoader(range(6), None, sampler=kind())
    assert list(left_to_us.repeat(3).iterate(epoch=4)) == orders(4, 5, 6)


class Permuted(Curriculum):
    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.order = np.array(order(epoch))

    def __getitem__(self, i):
        return self.order[i]


@pytest.mark.parametrize("kind", [Curriculum, Permuted])
def test_a_programs_own_epoch_is_seen_in_a_dataset_that_keeps_no_integer(kind):
    dataset = kind()
    loader = DataLoader(dataset, None)
    for epoch in range(3):
        dataset.set_epoch(100 + epoch)
        assert list(loader.repeat(2).iterate(epoch=epoch)) == orders(100 + epoch, 100 + epoch)
    assert list(DataLoader(kind(), None).repeat(3).iterate(epoch=4)) == orders(4, 5, 6)


@pytest.mark.parametrize("kind", [Reseeded, Reordered, Curriculum, Permuted])
def test_a_program_takes_over_an_object_that_has_followed_the_pipeline(kind):
    thing = kind()
    is_dataset = isinstance(thing, Curriculum)
    loader = DataLoader(thing, None) if is_dataset else DataLoader(range(6), None, sampler=thing)
    assert list(loader.iterate(epoch=1)) == order(1)
    thing.set_epoch(100)
    assert list(loader) == order(100)


def test_counting_the_indices_of_a_sampler_leaves_its_epoch_to_us():
    class Renewed(Reseeded):
        def set_epoch(self, epoch):
            self.rng = random.Random(epoch)

    sampler = Renewed()
    loader = DataLoader(range(6), None, sampler=sampler)
    for epoch in range(3):
        assert list(loader.iterate(epoch=epoch)) == order(epoch)
        assert sum(1 for _ in sampler) == 6


def test_what_workers_change_in_a_dataset_is_not_taken_for_the_programs_call():
    class Remembering:
        def set_epoch(self, epoch):
            self.seed = epoch

        def __len__(self):
            return 6

        def __getitem__(self, i):
            support.wait_until(lambda: not any("indices" in t.name for t in support.our_threads()))
            self.reads = getattr(self, "reads", 0) + 1
            return order(self.seed)[i]

    loader = DataLoader(Remembering(), 6, num_workers=2)
    assert read(loader.repeat(3).iterate(epoch=1)) == [order(1), order(2), order(3)]


def test_a_set_epoch_that_needs_more_than_the_epoch_is_left_alone():
    class Scheduled(Indexed):
        def set_epoch(self, epoch, total):
            self.epoch = epoch

    assert list(DataLoader(Scheduled(), None).repeat(2)) == orders(0, 0)


def test_a_run_in_another_epoch_warns():
    root = DataLoader(Indexed(), None)
    train = root.repeat(2).iterate(epoch=1)
    next(train)
    with pytest.warns(RuntimeWarning, match="set_epoch.0. on a dataset that another pass"):
        assert list(root.iterate(epoch=0)) == order(0)
    train.close()
    assert list(root.iterate(epoch=3)) == order(3)


def test_what_else_changes_in_a_dataset_or_sampler_leaves_its_epoch_to_us():
    class Augmented(Secretive):
        __iter__ = None
        file = None

        def __init__(self):
            self.is_open = False

        def __len__(self):
            return 6

        def __getitem__(self, i):
            self.file = object()
            self.is_open = True
            return order(self.seed)[i]

    dataset = Augmented()
    loader = DataLoader(dataset, None)
    sampled = DataLoader(range(6), None, sampler=Reseeded())
    held = []
    for epoch in range(3):
        first = dataset[epoch]
        assert list(loader.iterate(epoch=epoch)) == order(epoch)
        dataset.strength = 0.1 * first
        held.append(sampled.iterate(epoch=epoch))
        assert next(held[-1]) == order(epoch)[0]
