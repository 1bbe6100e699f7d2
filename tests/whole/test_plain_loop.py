"""A sound program's code gets exactly the calls of a plain loop.

Calls are written to a list of this module's, where those to a copy of a function would land too.
"""

import itertools
import random

import numpy as np
import pytest

from prefetch import DataLoader, Hosts, Pipeline

N = 43
CONSTANT = np.ones(3)
RECORDS = [{"i": i, "x": np.full(2, i), "constant": CONSTANT} for i in range(N)]
BATCHES = [list(range(start, min(start + 8, N))) for start in range(0, N, 8)]
calls = []


def note(name, *records):
    """Each call draws too, as augmentation does."""
    assert all(record["x"][0] == record["i"] for record in records)
    calls.append((name, [record["i"] for record in records]))
    np.random.rand(), random.random()


def read(i):
    note("read", RECORDS[i])
    return RECORDS[i]


def source():
    return map(read, range(N))


def same(record):
    note("fn", record)
    return record


def twice(record):
    return [same(record)] * 2


def one_at_a_time(records, _):
    yield from map(same, itertools.islice(records, 1))


def size(record):
    return same(record)["i"] * 0 + 1


def collate(records):
    """Fillers are copies, so only the real records are noted."""
    note("collate", *{record["i"]: RECORDS[record["i"]] for record in records}.values())
    return {"x": np.stack([record["x"] for record in records])}


class Dataset:
    epoch = 0

    def set_epoch(self, epoch):
        calls.append(("set_epoch", epoch))

    def __len__(self):
        return N

    def __getitem__(self, i):
        return read(i)


class Bulk(Dataset):
    def __getitems__(self, indices):
        calls.append(("read many", indices))
        return [RECORDS[i] for i in indices]


class Iterable:
    epoch = 0
    set_epoch = Dataset.set_epoch

    def __iter__(self):
        calls.append(("iter", None))
        return source()


class Sampler(Iterable):
    def __iter__(self):
        calls.append(("sample", None))
        return iter(range(N))


def each(fn, records=source):
    return lambda: [fn(record) for record in records()]


def in_batches(records=source):
    def loop():
        items = iter(records())
        while batch := list(itertools.islice(items, 8)):
            collate(batch)

    return loop


def sampled():
    return map(read, Sampler())


def loader(dataset, **options):
    return lambda w: DataLoader(
        dataset, 8, num_workers=w, processes=False, collate_fn=collate, **options
    )


def batched(**options):
    return lambda w: Pipeline(source).batch(8, collate_fn=collate, **options)


# Each is a pipeline for a number of workers, and the loop that it stands for.
PROGRAMS = {
    "source": (lambda w: Pipeline(Iterable()).map(same), each(same, Iterable)),
    "indexed source": (lambda w: Pipeline(Dataset()).map(same), each(same)),
    "map": (lambda w: Pipeline(source).map(same, workers=w, max_errors=1), each(same)),
    "random_map": (
        lambda w: Pipeline(source).random_map(lambda record, _: same(record), workers=w),
        each(same),
    ),
    "filter": (lambda w: Pipeline(source).filter(same), each(same)),
    "flat_map": (
        lambda w: Pipeline(source).flat_map(twice, workers=w and "auto").map(same),
        each(lambda record: [*map(same, twice(record))]),
    ),
    "flat_map of a source": (
        lambda w: Pipeline([0]).flat_map(lambda _: Iterable(), workers=w).map(same),
        each(same, Iterable),
    ),
    "interleave": (lambda w: Pipeline(source).interleave(twice, 1, workers=w), each(same)),
    "take, shuffle": (lambda w: Pipeline(source).take(N).shuffle(1).map(same), each(same)),
    "mix, zip": (
        lambda w: Pipeline.zip([Pipeline.mix([Pipeline(source)])]).map(lambda one: same(*one)),
        each(same),
    ),
    "concat, skip": (
        lambda w: Pipeline.concat([Pipeline(source).skip(0), Pipeline([])]).map(same),
        each(same),
    ),
    "apply": (lambda w: Pipeline(source).apply(one_at_a_time), each(same)),
    "unbatch": (lambda w: Pipeline(source).map(twice).unbatch(), each(same)),
    "for_host": (
        lambda w: Pipeline(Dataset).for_host(Hosts(0, 1)).map(same),
        each(same),
    ),
    "batch": (batched(), in_batches()),
    "batch, padded": (batched(pad_last=True), in_batches()),
    "bucket": (
        lambda w: Pipeline(source).bucket(size, [1], 8, collate_fn=collate, pad_last=True),
        in_batches(lambda: map(same, source())),
    ),
    "to the devices": (
        lambda w: batched()(w).pad_and_mask(8).stack(2).shard(axis=1).prefetch_to_device(w),
        in_batches(),
    ),
    "loader": (loader(Dataset()), in_batches()),
    "loader, padded": (loader(Dataset(), pad_last=True, max_errors=2), in_batches()),
    "loader, iterable": (loader(Iterable(), pad_last=True), in_batches(Iterable)),
    "loader, sampler": (loader(Dataset(), sampler=Sampler()), in_batches(sampled)),
    "loader, in bulk": (
        loader(Bulk(), pad_last=True),
        lambda: [collate(Bulk().__getitems__(indices)) for indices in BATCHES],
    ),
    "loader, unbatched": (
        lambda w: DataLoader(Dataset(), None, num_workers=w, processes=False, collate_fn=same).map(
            same
        ),
        each(lambda record: same(same(record))),
    ),
}
programs = pytest.mark.parametrize(("build", "loop"), PROGRAMS.values(), ids=PROGRAMS)


def observe(run):
    """The calls that it makes, and where it leaves the global generators."""
    calls.clear()
    np.random.seed(0)
    random.seed(0)
    run()
    return calls.copy(), np.random.rand(), random.random()


@programs
def test_the_calls_are_those_of_a_plain_loop_in_its_order(build, loop):
    assert observe(lambda: list(build(0))) == observe(loop)


@programs
def test_workers_change_only_their_order(build, loop):
    made, *draws = observe(lambda: list(build(3).prefetch()))
    expected, *expected_draws = observe(loop)
    assert sorted(made, key=repr) == sorted(expected, key=repr)
    assert draws == expected_draws


@pytest.mark.parametrize("kind", [Dataset, Bulk])
def test_later_epochs_of_a_loader_are_plain_loops_too(kind):
    pipeline = loader(kind())(0)
    assert observe(lambda: list(pipeline)) == observe(lambda: list(pipeline))


def test_a_source_with_an_order_of_its_own_resumes_in_that_order():
    class Backwards(Bulk):
        def __iter__(self):
            return reversed(range(N))

    stream = iter(Pipeline(Backwards()))
    head = list(itertools.islice(stream, 20))
    assert head + list(Pipeline(Backwards()).iterate(stream.state())) == list(Backwards())
    assert list(Pipeline(Backwards()).for_host(Hosts(0, 2))) == list(Backwards())[::2]
