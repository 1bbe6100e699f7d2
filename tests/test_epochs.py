"""Epochs where they meet other people's sources and samplers, other chains, and empty passes."""

import gc
import itertools
import random

import numpy as np
import pytest

from prefetch import DataLoader, Hosts, Pipeline
from tests import support
from tests.support import Tracked, read, via_json
from tests.test_replay import run_for


def order(epoch):
    return random.Random(epoch).sample(range(6), 6)


def orders(*epochs):
    return [x for epoch in epochs for x in order(epoch)]


class Shuffled:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(order(self.epoch))


class Secretive:
    """It does not show its epoch."""

    seed = 0

    def set_epoch(self, epoch):
        self.seed = epoch

    def __iter__(self):
        return iter(order(self.seed))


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


class Reseeded:
    def __init__(self):
        self.rng = random.Random()

    def set_epoch(self, epoch):
        self.rng.seed(epoch)

    def __iter__(self):
        return iter(self.rng.sample(range(6), 6))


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


class Curriculum:
    scale = 0.0

    def set_epoch(self, epoch):
        self.scale = epoch / 8

    def __len__(self):
        return 6

    def __getitem__(self, i):
        return order(int(self.scale * 8))[i]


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


@pytest.mark.parametrize("make", [Shuffled, lambda: Pipeline(Shuffled())])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_input_gets_the_epoch_of_its_item(make, workers):
    def build():
        return Pipeline([0]).flat_map(lambda _: make(), workers=workers).repeat(3)

    head, state = run_for(build(), 8)
    assert head + list(build().iterate(state)) == orders(0, 1, 2)


def test_an_indexed_input_that_is_open_in_two_epochs_is_read_whole_in_each():
    class Shard(Curriculum):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch
            super().set_epoch(epoch)

    both = Pipeline([Shard()]).repeat(2).interleave(lambda dataset: dataset, 2)
    assert sorted(both) == sorted(orders(0, 1))


@pytest.mark.parametrize("kind", [Shuffled, Secretive])
def test_an_input_keeps_the_epoch_that_its_function_has_set(kind):
    def make(_):
        thing = kind()
        thing.set_epoch(7)
        return thing

    assert list(Pipeline([0]).flat_map(make).repeat(2)) == orders(7, 7)


def test_a_source_of_format_1_goes_on_as_it_would_have():
    state = {"version": 1, "recipe": ["source", "repeat"], "epoch": 1, "position": [2, 1]}
    stream = Pipeline(Shuffled()).repeat(3).iterate({**state, "checksum": "698eaac5"})
    assert read(stream, 5) == orders(0, 0)[2:7]
    assert list(Pipeline(Shuffled()).repeat(3).iterate(via_json(stream.state()))) == order(0)[1:]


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


def test_repeat_goes_on_after_a_pass_that_a_filter_has_emptied():
    late = Pipeline.per_epoch(lambda epoch: [epoch]).filter(lambda epoch: epoch % 100 == 99)
    assert list(late.repeat(300).iterate(epoch=0)) == [99, 199, 299]
    assert list(late.repeat().take(2).iterate(epoch=0)) == [99, 199]
    passes = itertools.count()
    rare = Pipeline([1]).cache().filter(lambda _: next(passes) % 5 == 0)
    assert len(list(rare.repeat().take(9))) == 9
    assert list(Pipeline.per_epoch(range).repeat(3)) == [0, 0, 1]


def test_repeat_gives_up_on_data_that_never_comes():
    with pytest.warns(RuntimeWarning, match="none has got through in 1000 passes"):
        assert list(Pipeline([1]).batch(2, drop_last=True).map(abs, max_errors=1).repeat()) == []
    assert list(Pipeline(list).repeat(10**12)) == list(Pipeline(iter([])).repeat(5)) == []


@pytest.mark.parametrize("stop", ["first", "all"])
@pytest.mark.parametrize("count", [None, 5])
def test_an_input_that_is_empty_under_repeat_does_not_end_a_mix_in_silence(stop, count):
    inputs = [Pipeline([1]).repeat(), Pipeline(Tracked(0)).repeat(count).map(abs).take(9)]
    with pytest.warns(RuntimeWarning, match="Input 1 of the mix is empty") as caught:
        list(Pipeline.mix(inputs, stop=stop).take(50))
    assert len(caught) == 1


def draw(index, rng):
    return index, rng.random()


@pytest.mark.parametrize("index", [3, "name"])
def test_an_index_that_comes_again_gets_draws_of_its_own(index):
    def build(times, size=7):
        dataset = {"name": 3} if index == "name" else range(5)
        loader = DataLoader(dataset, size, sampler=[index] * times, transform=draw, collate_fn=list)
        return loader.flat_map(list)

    values = list(build(50))
    assert len(set(values)) == 50 and values == list(build(50, size=3))
    assert values[:1] == list(build(1))
    assert list(build(50).iterate(run_for(build(50), 20)[1])) == values[20:]


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: DataLoader(range(9), None, True, seed=seed),
        lambda seed: DataLoader(range(9), None, transform=draw, seed=seed),
        lambda seed: DataLoader(range(9), None, weights=np.ones(9), seed=seed),
        lambda seed: Pipeline(range(9)).shuffle(9, seed=seed),
    ],
)
def test_inputs_of_a_mix_that_share_a_seed_warn(make):
    with pytest.warns(RuntimeWarning, match="Inputs 0 and 2 of the mix.*seed=") as caught:
        Pipeline.mix([make(0), make(1), make(0)])
    assert len(caught) == 1 and caught[0].filename == __file__
    Pipeline.mix([make(0), make(1)])


def test_a_new_epoch_waits_for_a_dropped_pass_to_leave_its_sampler(gate, monkeypatch):
    monkeypatch.setattr("prefetch._runtime.sharing.OVERLAP_SECONDS", support.LIMIT)

    class Lazy(Reseeded):
        def __iter__(self):
            yield self.rng.randrange(99)
            gate.block()
            yield self.rng.randrange(99)

    loader = DataLoader(range(99), None, sampler=Lazy(), num_workers=1)
    dropped = loader.iterate(epoch=0).start()
    gate.wait_until_reached()
    del dropped
    stream = loader.iterate(epoch=1).start()
    support.wait_until(lambda: any(map(support.is_waiting_for_its_turn, support.our_threads())))
    gate.open()
    expected = random.Random(1)
    assert list(stream) == [expected.randrange(99), expected.randrange(99)]
