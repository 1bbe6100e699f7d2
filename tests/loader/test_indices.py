import collections
import itertools
import random
import tracemalloc

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import ArrayDataset, Collate, Concat, DataLoader, Hosts, Pad, Pipeline
from prefetch._state import randomness
from tests.loader.support import Records, ids, joined, workers
from tests.runtime.support import state_after
from tests.stages.support import run_for
from tests.support import read, via_json


def loaders(dataset, count, **options):
    return [DataLoader(dataset, 12, True, hosts=Hosts(i, count), **options) for i in range(count)]


@hypothesis.given(st.integers(0, 40), st.sampled_from([2, 3, 4, 12]), st.booleans())
def test_global_batches_are_the_same_for_any_number_of_hosts(n, count, arrays):
    dataset = ArrayDataset({"i": np.arange(n)}) if arrays else [{"i": i} for i in range(n)]
    batches = joined(loaders(dataset, count, pad_last=True))
    assert batches == joined(loaders(dataset, 1, pad_last=True))
    real = [i for batch in batches for i in itertools.compress(batch["i"], batch["mask"])]
    assert sorted(real) == list(range(n)) and all(len(batch["i"]) == 12 for batch in batches)
    assert joined(loaders(dataset, count, drop_last=True)) == joined(
        loaders(dataset, 1, drop_last=True)
    )


def test_a_state_from_two_hosts_resumes_on_three():
    dataset = [{"i": i} for i in range(50)]
    options = {"pad_last": True, "transform": lambda e, rng: {**e, "noise": rng.random()}}
    streams = [iter(loader.repeat(2)) for loader in loaders(dataset, 2, **options)]
    for stream in streams:
        read(stream, 3)
    state = via_json(streams[0].state())
    assert state == streams[1].state()
    resumed = [loader.repeat(2).iterate(state) for loader in loaders(dataset, 3, **options)]
    assert joined(resumed) == joined(streams)


def test_bad_records_are_masked_on_every_host_and_counted_once():
    def transform(example, _):
        return {"i": 30 // (example % 5) and example}

    streams = list(
        map(iter, loaders(range(13), 12, pad_last=True, max_errors=3, transform=transform))
    )
    real = [i for b in joined(streams) for i in itertools.compress(b["i"], b["mask"])]
    assert sorted(real) == [i for i in range(13) if i % 5]
    assert sum(stream.report().stages[-1].skips for stream in streams) == 3


def test_1024_hosts_and_a_billion_examples(monkeypatch):
    n, share, work = 10**9, 8, collections.Counter()
    permutation = randomness.permutation

    def counting(key, n):
        order = permutation(key, n)
        return lambda positions: work.update(positions=len(positions)) or order(positions)

    monkeypatch.setattr(randomness, "permutation", counting)

    def first_batch(index, count):
        work.clear()
        record = lambda example, _: work.update(reads=1) or example  # noqa: E731
        options = {"hosts": Hosts(index, count), "pad_last": True, "collate_fn": list}
        loader = DataLoader(range(n), share * count, True, transform=record, **options)
        return next(iter(loader))[0], dict(work)

    batches, works = zip(*(first_batch(index, 1024) for index in range(1024)))
    assert all(each == first_batch(1, 2)[1] for each in works[::100])
    assert works[0]["reads"] == share
    whole = next(iter(DataLoader(range(n), share * 1024, True))).tolist()
    assert list(itertools.chain(*batches)) == whole and len(set(whole)) == share * 1024


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": range(7)}, "short last batch"),
        ({"batch_size": 3}, "multiple of 2"),
        ({"max_errors": 1}, "max_errors.*pad_last"),
        ({"collate_fn": Collate({"t": "pad"})}, "'t'.*exactly one size"),
        ({"collate_fn": Collate({"t": Pad([2, 4])})}, "exactly one size"),
        ({"collate_fn": Collate({"t": Concat(groups=2)})}, "exactly one size"),
        ({"sampler": [0]}, "a sampler"),
        ({"batch_sampler": [[0]], "batch_size": 1}, "a batch_sampler"),
        ({"dataset": iter([1])}, "iterable dataset.*sync_hosts"),
    ],
)
def test_what_could_differ_between_hosts_is_refused(options, message):
    options = {"dataset": range(8), "batch_size": 4, **options}
    with pytest.raises(ValueError, match=message):
        DataLoader(**options, hosts=Hosts(0, 2))
    DataLoader(**options, hosts=Hosts(0, 1))


def test_a_second_shuffled_run_must_name_its_epoch():
    (loader, _) = loaders(range(24), 2)
    state = iter(loader).state()
    mixed = Pipeline.mix([loader])
    iter(mixed)
    for pipeline in (loader, loader.prefetch(), mixed):
        with pytest.raises(ValueError, match="set_epoch"):
            iter(pipeline)
    loader.set_epoch(1)
    assert read(loader) == read(loader.iterate(epoch=1)) != read(loader.iterate(state))
    unshuffled = DataLoader(range(4), 2, hosts=Hosts(0, 2))
    assert read(unshuffled) == read(unshuffled)


@workers
def test_samplers(workers):
    options = {"dataset": Records(9), "num_workers": workers, "processes": False}
    assert ids(DataLoader(batch_size=2, sampler=[4, 4, 1], **options)) == [[4, 4], [1]]
    loader = DataLoader(batch_sampler=[[3], (1, 2)], **options)
    assert (ids(loader), len(loader), loader.batch_size) == ([[3], [1, 2]], 2, None)
    assert list(DataLoader(batch_size=None, sampler=[2], **options)) == [{"i": 2}]
    assert read(
        DataLoader({"a": 1, "b": 2}, 2, sampler="ba", num_workers=workers, processes=False)
    ) == [[2, 1]]
    with pytest.raises(ValueError, match="batch_sampler is empty"):
        list(DataLoader(batch_sampler=[[]], **options))


def test_a_dataset_may_grow_between_epochs_and_call_jax():
    dataset = [1, 2]
    loader = DataLoader(
        dataset, 4, num_workers=2, processes=False, transform=lambda x, _: jnp.square(x)
    )
    assert read(loader) == [[1, 4]]
    dataset.append(3)
    assert read(loader) == [[1, 4, 9]]


def test_each_epoch_has_a_new_order_and_set_epoch_picks_one():
    loader = DataLoader(range(30), 30, shuffle=True)
    orders = [read(loader)[0] for _ in range(3)]
    assert len(set(map(tuple, orders))) == 3 and all(sorted(o) == list(range(30)) for o in orders)
    loader.set_epoch(1)
    assert read(loader) + read(loader) == orders[1:]


def test_a_billion_examples_need_little_memory():
    tracemalloc.start()
    first = next(iter(DataLoader(range(10**9), 256, shuffle=True)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(first)) == 256 and first.max() > 9 * 10**8 and peak < 5 * 10**6


def test_a_sampler_that_draws_other_indices_is_caught_on_resume():
    rng = random.Random(0)
    pipeline = DataLoader(range(50), 5, sampler=lambda: rng.sample(range(50), 50))
    with pytest.raises(ValueError, match="other indices"):
        next(pipeline.iterate(state_after(pipeline, 2)))


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize("hold", [lambda p: p, lambda p: p.shuffle(3)])
def test_a_pipeline_as_a_sampler_resumes_in_any_epoch(ahead, hold):
    def build(runs_before=0):
        sampler = Pipeline(range(8)).shuffle(8)
        for _ in range(runs_before):
            list(sampler)
        return hold(DataLoader(range(8), None, sampler=sampler, num_workers=1).repeat(3))

    whole = list(build(ahead))
    assert whole[:8] != whole[8:16]
    for position in range(1, 24, 3):
        head, state = run_for(build(ahead), position)
        assert head + list(build().iterate(state)) == whole
    stream = iter(unbroken := build())
    list(stream)
    assert list(build().iterate(stream.state())) == list(unbroken)


@pytest.mark.parametrize("size", [10**12, 10**30])
def test_a_batch_size_far_beyond_the_data_gives_one_batch(size):
    assert read(DataLoader(range(10), size)) == [list(range(10))]
    assert read(DataLoader(range(10), size, drop_last=True)) == []
