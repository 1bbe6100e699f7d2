import gc

import pytest

from prefetch import DataLoader, Pipeline
from tests.stages.support import Reseeded, Secretive, Shuffled, order, orders, run_for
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
    "iterable": (Shuffled, lambda thing: DataLoader(thing, None, num_workers=1, processes=False)),
    "indexed": (Indexed, lambda thing: DataLoader(thing, None, num_workers=2, processes=False)),
}
users = pytest.mark.parametrize(("kind", "use"), USERS.values(), ids=USERS)


@users
def test_repeat_and_a_named_epoch_reach_set_epoch(kind, use):
    pipeline = use(kind())
    assert list(pipeline.repeat(3)) == orders(0, 1, 2)
    assert list(pipeline) == orders(2)  # A plain loop calls nothing.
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


@pytest.mark.parametrize("name", [name for name in USERS if name != "secretive"])
def test_an_epoch_that_the_object_shows_wins_over_repeat_and_a_named_one(name):
    kind, use = USERS[name]
    thing = kind()
    pipeline = use(thing)
    for epoch in (7, 7, 1, 0, 2):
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


@users
def test_a_resume_at_the_end_of_a_named_epoch_sets_the_next(kind, use):
    stream = use(kind()).iterate(epoch=4)
    list(stream)
    assert list(use(kind()).iterate(stream.state())) == order(5)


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
    list(Pipeline(Slotted()).repeat(1))
    assert 2 in freed


def loader_over(kind, thing, **options):
    if kind is Indexed:
        return DataLoader(thing, None, **options)
    return DataLoader(range(6), None, sampler=thing, **options)


kinds = pytest.mark.parametrize("kind", [Shuffled, Secretive, Indexed])


@kinds
@pytest.mark.parametrize("workers", [0, 2])
def test_the_last_caller_of_set_epoch_wins(kind, workers):
    thing = kind()
    loader = loader_over(kind, thing, num_workers=workers, processes=False)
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


def test_a_source_that_needs_set_epoch_before_any_read():
    class Unready:
        def set_epoch(self, epoch):
            self.order = order(epoch)

        def __iter__(self):
            return iter(self.order)

    assert list(Pipeline(Unready(), relay_epoch=True)) == order(0)
    assert list(Pipeline(Unready()).repeat(2)) == orders(0, 1)


@pytest.mark.parametrize("kind", [Secretive, Reseeded])
def test_a_hidden_epoch_is_the_programs_in_a_plain_loop_even_after_a_repeat(kind):
    sampler = kind()
    loader = DataLoader(range(6), None, sampler=sampler)
    assert list(loader.repeat(2)) == orders(0, 1)
    for epoch in (100, 7):
        sampler.set_epoch(epoch)
        assert list(loader) == order(epoch)


@pytest.mark.parametrize("workers", [0, 2])
def test_no_other_attribute_keeps_repeat_in_one_epoch(workers):
    class Counting(Secretive):
        __iter__ = None
        reads = 0

        def __len__(self):
            return 6

        def __getitem__(self, i):
            self.reads += 1
            return order(self.seed)[i]

    dataset = Counting()
    loader = DataLoader(dataset, None, num_workers=workers, processes=False)
    dataset[0]
    assert list(loader.repeat(3)) == orders(0, 1, 2)


def test_a_sampler_that_counts_its_own_epochs_resumes():
    class SelfCounting(Shuffled):
        def __iter__(self):
            self.epoch += 1
            return iter(order(self.epoch - 1))

    def build():
        return DataLoader(range(6), None, sampler=SelfCounting()).repeat(3)

    for position in range(18):
        head, state = run_for(build(), position)
        assert head + list(build().iterate(state)) == orders(0, 1, 2)


def test_a_set_epoch_that_needs_more_than_the_epoch_is_left_alone():
    class Scheduled(Indexed):
        def set_epoch(self, epoch, total):
            self.epoch = epoch

    assert list(DataLoader(Scheduled(), None).repeat(2)) == orders(0, 0)


def test_a_dataset_is_not_moved_to_another_epoch_under_a_stream_that_reads_it():
    root = DataLoader(Indexed(), None)
    train = root.repeat(2).iterate(epoch=1)
    first = next(train)
    with pytest.raises(RuntimeError, match="still being read in epoch 1.*Close the other"):
        list(root.iterate(epoch=0))
    assert [first, *train] == orders(1, 2)
    assert list(root.iterate(epoch=0)) == order(0)
