"""The keyed permutation and the plan that splits it among hosts."""

import collections
import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

from prefetch import ArrayDataset, Collate, Concat, DataLoader, Hosts, Pad, Pipeline
from prefetch._devices.hosts import part
from prefetch._state import draws
from tests.support import read, via_json


def test_draw_is_splitmix64():
    assert draws.draw(0, 0) == 0xE220A8397B1DCDAF
    assert draws._draws(7, np.arange(3, dtype=np.uint64)).tolist() == [
        draws.draw(7, i) for i in range(3)
    ]


@pytest.mark.parametrize(
    ("n", "first"),
    [
        (5, [2, 3, 0, 4, 1]),
        (4096, [2818, 1238, 1917, 2895, 2459]),
        (4097, [1733, 990, 2127, 159, 3237]),
        (60000, [13077, 20034, 16739, 49700, 48158]),
        (1000000000, [348184932, 305117423, 215071036, 771758025, 351555641]),
        (1099511627776, [964685133264, 475439452078, 179641414413, 807715617780, 121949750975]),
    ],
)
def test_the_order_never_changes(n, first):
    """Saved states rest on these values."""
    assert next(DataLoader(range(n), 5, True, seed=3).iterate(epoch=2)).tolist() == first


@hypothesis.given(st.integers(1, 20_000) | st.sampled_from([4096, 4097, 8192]), st.integers(0, 99))
def test_it_is_a_permutation(n, key):
    assert (np.sort(draws.permutation(key, n)(np.arange(n))) == np.arange(n)).all()


def orders(n, positions, count):
    keys = (draws.make_key("order", 0, epoch) for epoch in range(count))
    return np.array([draws.permutation(key, n)(np.array(positions)) for key in keys])


def test_every_order_of_five_is_equally_likely():
    _, counts = np.unique(orders(5, range(5), 12_000), axis=0, return_counts=True)
    assert len(counts) == 120 and stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("n", [4097, 3_000_000])
def test_large_orders_are_even_and_neighbours_are_independent(n):
    def is_even(a, b):
        return stats.chisquare(np.bincount(a * 8 + b, minlength=64)).pvalue > 0.001

    across_epochs = orders(n, [0, 1], 1500) * 8 // n
    assert is_even(*across_epochs.T)
    (one,) = orders(n, range(4000), 1)
    assert is_even(*(one * 8 // n).reshape(-1, 2).T)
    assert is_even(*(one % 8).reshape(-1, 2).T)
    assert is_even(one % 8, np.arange(4000) % 8)


def loaders(dataset, count, **options):
    return [DataLoader(dataset, 12, True, hosts=Hosts(i, count), **options) for i in range(count)]


def joined(streams):
    """The global batches. Fails if the hosts differ in steps."""
    return [
        {key: [row for batch in step for row in batch[key]] for key in step[0]}
        for step in zip(*map(read, streams), strict=True)
    ]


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
    permutation = draws.permutation

    def counting(key, n):
        order = permutation(key, n)
        return lambda positions: work.update(positions=len(positions)) or order(positions)

    monkeypatch.setattr(draws, "permutation", counting)

    def first_batch(index, count):
        work.clear()
        record = lambda example, _: work.update(reads=1) or example  # noqa: E731
        options = {"hosts": Hosts(index, count), "pad_last": True, "collate_fn": list}
        loader = DataLoader(range(n), share * count, True, transform=record, **options)
        return next(iter(loader))[0], dict(work)

    batches, works = zip(*(first_batch(index, 1024) for index in range(1024)))
    assert all(each == first_batch(1, 2)[1] for each in works[::100])
    assert works[0]["reads"] == share + 1  # And the one record that sets the layout.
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


def test_hosts_checks_its_numbers():
    assert Hosts.current() == Hosts(0, 1)
    for index, count in ((2, 2), (-1, 2), (0, 0)):
        with pytest.raises(ValueError, match="must be"):
            Hosts(index, count)


def test_the_part_of_a_host_follows_the_rows_that_it_holds():
    replicas = {0: {(4, 6), (6, 8)}, 1: {(0, 2), (2, 4)}, 2: {(4, 6), (6, 8)}, 3: {(0, 2), (2, 4)}}
    assert [part(replicas, 8, host) for host in replicas] == [(1, 2), (0, 2)] * 2
    for held in (
        {0: {(0, 1), (2, 3)}, 1: {(1, 2), (3, 4)}},
        {0: {(0, 1)}, 1: {(1, 2), (2, 3), (3, 4)}},
        {0: {(0, 2)}, 1: {(0, 2), (2, 4)}},
    ):
        with pytest.raises(ValueError, match="unbroken, equal run"):
            part(held, 4, 0)
