import copy
import itertools
import threading
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import ArrayDataset, Collate, DataLoader
from tests import support
from tests.support import Boom, Tracked, read

workers = pytest.mark.parametrize("workers", [0, 3])


class Records:
    """Record `i` is `{"i": i}`. It cannot be pickled."""

    def __init__(self, n, bad=(), error=Boom):
        self.n, self.bad, self.error = n, bad, error
        self.reads, self.threads, self.lock = [], set(), threading.Lock()

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        assert type(i) is int
        self.reads.append(i)
        self.threads.add(threading.current_thread())
        if i in self.bad:
            raise self.error("bad record")
        return {"i": i}


class Bulk(Records):
    bulk_reads = 0

    def __getitems__(self, indices):
        self.bulk_reads += 1
        return [self[i] for i in indices]


kinds = pytest.mark.parametrize("kind", [Records, Bulk])


def ids(batches):
    return [batch["i"].tolist() for batch in batches]


@kinds
@workers
def test_batches_and_length(kind, workers):
    dataset = kind(5)
    loader = DataLoader(dataset, 2, num_workers=workers)
    assert (len(loader), loader.batch_size, loader.dataset) == (3, 2, dataset)
    assert ids(loader) == [[0, 1], [2, 3], [4]]
    assert sorted(dataset.reads) == [0, 1, 2, 3, 4]
    assert (dataset.threads == {threading.current_thread()}) == (workers == 0)
    assert getattr(dataset, "bulk_reads", 3) == 3
    assert ids(DataLoader(dataset, 2, num_workers=workers, drop_last=True)) == [[0, 1], [2, 3]]
    padded = read(DataLoader(dataset, 3, num_workers=workers, pad_last=True))
    assert padded == [{"i": [0, 1, 2], "mask": [1, 1, 1]}, {"i": [3, 4, 4], "mask": [1, 1, 0]}]
    assert list(DataLoader(kind(0), 2, True, num_workers=workers, pad_last=True)) == []


@workers
def test_samplers(workers):
    options = {"dataset": Records(9), "num_workers": workers}
    assert ids(DataLoader(batch_size=2, sampler=[4, 4, 1], **options)) == [[4, 4], [1]]
    loader = DataLoader(batch_sampler=[[3], (1, 2)], **options)
    assert (ids(loader), len(loader), loader.batch_size) == ([[3], [1, 2]], 2, None)
    assert list(DataLoader(batch_size=None, sampler=[2], **options)) == [{"i": 2}]
    assert read(DataLoader({"a": 1, "b": 2}, 2, sampler="ba", num_workers=workers)) == [[2, 1]]
    with pytest.raises(ValueError, match="batch_sampler is empty"):
        list(DataLoader(batch_sampler=[[]], **options))


def test_a_dataset_may_grow_between_epochs_and_call_jax():
    dataset = [1, 2]
    loader = DataLoader(dataset, 4, num_workers=2, transform=lambda x, _: jnp.square(x))
    assert read(loader) == [[1, 4]]
    dataset.append(3)
    assert read(loader) == [[1, 4, 9]]


def test_an_iterable_dataset_is_read_once_by_one_thread():
    source = Tracked(10)
    assert read(DataLoader(source(), 4, num_workers=7)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert source.opened == len(source.threads) == 1


def test_the_workers_share_the_first_batch():
    barrier = threading.Barrier(4, timeout=support.LIMIT)
    loader = DataLoader(range(4), 4, num_workers=4, transform=lambda x, _: (barrier.wait(), x)[1])
    assert read(loader) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("workers", [0, 2])
def test_close_does_not_wait_for_the_rest_of_a_batch(workers):
    dataset = Records(10**6)
    with iter(DataLoader(dataset, 10**6, num_workers=workers).prefetch()).start():
        support.wait_until(lambda: dataset.reads)
    assert not support.our_threads() and len(dataset.reads) < 10**6


def test_transform_draws_depend_on_seed_epoch_and_index_alone():
    def draws(epoch=0, **options):
        loader = DataLoader(range(12), transform=lambda i, rng: (i, rng.random()), **options)
        return {i: x for batch in read(loader.iterate(epoch=epoch)) for i, x in zip(*batch)}

    expected = draws()
    assert draws(batch_size=5, shuffle=True, num_workers=7) == expected
    assert draws(batch_size=2, sampler=np.arange(12)[::-1], num_workers=1) == expected
    assert len({*expected.values(), *draws(epoch=1).values(), *draws(seed=1).values()}) == 36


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


@pytest.mark.parametrize(("workers", "factor", "ahead"), [(1, 1, 2), (1, 2, 2), (3, 2, 6)])
def test_look_ahead_is_bounded_and_a_message_reaches_the_batches_after_it(workers, factor, ahead):
    made, scale = [], [1]
    loader = DataLoader(
        range(1, 21),
        num_workers=workers,
        prefetch_factor=factor,
        collate_fn=lambda one: (value := one[0] * scale[-1], made.append(value))[0],
        worker_recv_fn=scale.append,
    )
    stream = iter(loader)
    assert next(stream) == 1
    support.wait_until(lambda: len(made) == 1 + ahead)
    loader.send_to_worker(-1)
    assert list(stream) == [i if i <= 1 + ahead else -i for i in range(2, 21)]
    assert scale == [1, -1]


@pytest.mark.parametrize("iterable", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_worker_init_runs_once_on_each_worker_before_any_read(iterable, workers):
    local, calls = threading.local(), []

    def init(worker, name, *, scale):
        local.scale = scale
        calls.append((worker, name, threading.current_thread()))

    loader = DataLoader(
        (local.scale and i for i in range(6)) if iterable else range(6),
        num_workers=workers,
        transform=lambda i, _: i * local.scale,
        worker_init_fn=init,
        worker_init_args=[(name,) for name in "abc"[:workers]],
        worker_init_kwargs=[{"scale": 2}] * workers,
    )
    assert read(loader) == [[2 * i] for i in range(6)]
    assert sorted(call[:2] for call in calls) == list(enumerate("abc"[:workers]))
    assert len({call[2] for call in calls}) == workers


def test_an_error_in_one_workers_init_is_never_lost():
    with pytest.raises(ZeroDivisionError):
        next(iter(DataLoader([1], num_workers=5, worker_init_fn=lambda worker: 1 / (worker - 4))))


@kinds
@workers
@pytest.mark.parametrize("error", [Boom, IndexError, StopIteration])
def test_an_error_in_a_record_names_its_index(kind, workers, error):
    stream = iter(DataLoader(kind(9, {4, 5}, error), 3, num_workers=workers))
    assert ids([next(stream)]) == [[0, 1, 2]]
    with pytest.raises(RuntimeError if error is StopIteration else error, match="index 4"):
        next(stream)


def test_a_failing_collation_names_the_indices():
    with pytest.raises(ValueError, match=r"(?s)example 1.*indices \[2, 3\]"):
        list(DataLoader([[1], [1], [1], [1, 2]], 2))


def test_getitems_must_agree_with_its_indices_and_its_own_errors_are_kept():
    dataset = Bulk(4)
    for getitems, error, message in (
        (lambda indices: [{}], ValueError, "1 examples for 2 indices"),
        (lambda indices: {"i": indices, "j": [0]}, TypeError, "do not all have 2 rows"),
        (set, TypeError, "gave a set. Return a list"),
        (lambda indices: 1 / 0, ZeroDivisionError, r"indices \[0, 1\]"),
    ):
        dataset.__getitems__ = getitems
        with pytest.raises(error, match=message):
            list(DataLoader(dataset, 2))
    dataset.__getitems__ = np.array
    assert read(DataLoader(dataset, 2, collate_fn=lambda batch: batch)) == [[0, 1], [2, 3]]


@kinds
@workers
def test_max_errors_leaves_a_shorter_batch_or_a_masked_row(kind, workers):
    options = {"dataset": kind(7, {0, 2, 3, 6}), "batch_size": 2, "num_workers": workers}
    stream = iter(DataLoader(**options, max_errors=4))
    assert ids(stream) == [[1], [4, 5]]
    assert sum(stage.skips for stage in stream.report().stages) == 4
    padded = read(DataLoader(**options, max_errors=4, pad_last=True))
    assert [batch["mask"] for batch in padded] == [[0, 1], [0, 0], [1, 1], [0, 0]]
    assert [batch["i"] for batch in padded] == [[1, 1], [1, 1], [4, 5], [1, 1]]
    with pytest.raises(Boom, match="index 6"):
        list(DataLoader(**options, max_errors=3))


def test_a_dataset_with_no_good_record_fails_with_its_own_error():
    dataset = Records(10**9, range(10**9))
    with pytest.raises(Boom):
        list(DataLoader(dataset, 2, max_errors=5, pad_last=True))
    assert len(dataset.reads) < 50


def test_an_iterable_whose_whole_batch_is_bad_gets_no_batch():
    loader = DataLoader(
        iter([0, 0, 1]), 2, transform=lambda x, _: 1 // x, max_errors=2, pad_last=True
    )
    assert read(loader) == [([1, 1], [1, 0])]


@pytest.mark.parametrize("options", [{}, {"pad_last": True}, {"drop_last": True}])
def test_a_gather_gives_what_collating_each_example_does(options, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(20, dtype=np.uint8).reshape(10, 2))
    names = list("abcdefghij")
    dataset = ArrayDataset(
        {
            "x": np.load(tmp_path / "x.npy", mmap_mode="r"),
            "more": (jnp.arange(10.0), np.arange(20)[::2], list(range(10)), None),
            "text": [names, np.array(names)],
        }
    )
    fast = list(DataLoader(dataset, 4, True, **options))
    assert read(fast) == read(DataLoader(dataset, 4, True, collate_fn=Collate(), **options))
    assert type(fast[0]["x"]) is np.ndarray and fast[0]["x"].dtype == np.uint8


def test_a_subclass_of_array_dataset_is_read_through_its_own_getitem():
    class Negated(ArrayDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert read(DataLoader(Negated(np.arange(3)), 3)) == [[0, -1, -2]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_getitems_may_return_columns(size):
    def batches(getitems, **options):
        dataset = Bulk(5)
        dataset.__getitems__ = getitems
        return read(DataLoader(dataset, size, **options))

    def columns(indices):
        return np.array(indices), -np.array(indices)

    pairs = [(i, -i) for i in range(5)]
    expected = read(DataLoader(pairs, size))
    assert batches(columns) == expected
    assert batches(columns, collate_fn=lambda given: given) == expected
    assert batches(lambda indices: tuple(pairs[i] for i in indices)) == expected
    nested = batches(lambda indices: {"a": {"b": indices}}, transform=lambda x, _: x["a"]["b"])
    assert nested == [first for first, _ in expected]


def test_a_square_tuple_from_getitems_is_told_by_its_types_with_no_further_call():
    calls = []
    pairs = [(i, i / 2) for i in range(4)]

    def examples(indices):
        calls.append(indices)
        return tuple(pairs[i] for i in indices)

    for getitems in (examples, lambda indices: tuple(zip(*examples(indices)))):
        dataset = Bulk(4)
        dataset.__getitems__ = getitems
        assert read(DataLoader(dataset, 2)) == read(DataLoader(pairs, 2))
    assert calls == [[0, 1], [2, 3]] * 2


def test_the_attributes_of_torchs_loader_can_be_read_and_assigned():
    loader = DataLoader(range(5), 2, shuffle=True, in_order=False, pin_memory_device="cuda")
    assert (loader.drop_last, loader.timeout, loader.prefetch_factor) == (False, 0, 2)
    assert loader.collate_fn([1, 2]).tolist() == [1, 2]
    running = iter(loader)
    loader.drop_last = True
    loader.batch_size = 4
    loader.num_workers = 2
    loader.collate_fn = tuple
    loader.seed = 1
    same = DataLoader(range(5), 4, True, collate_fn=tuple, drop_last=True, seed=1)
    assert list(loader) == list(same.iterate(epoch=1)) and len(loader) == 1
    assert (loader.batch_size, loader.num_workers, loader.collate_fn) == (4, 2, tuple)
    assert len(list(running)) == 3
    loader.shuffle = False
    assert list(loader) == [(0, 1, 2, 3)] and callable(loader.shuffle)
    with pytest.raises(ValueError, match="batch_size must"):
        loader.batch_size = 0
    chain = loader.prefetch()
    loader.batch_size = 4
    with pytest.raises(AttributeError, match="made from this loader"):
        loader.batch_size = 3
    assert list(chain) == list(loader) == [(0, 1, 2, 3)]
    del chain
    loader.dataset = "abcde"
    assert list(loader) == [tuple("abcd")]


def test_a_subclass_may_set_attributes_before_and_after_init():
    class Mine(DataLoader):
        def __init__(self):
            self.timeout = 7
            super().__init__(range(3), 2, collate_fn=self.collate_fn)
            self.transform = "mine"
            self.generator = np.random.default_rng()
            self.drop_last = True

        def collate_fn(self, examples):
            return sum(examples)

    for loader in (Mine(), copy.deepcopy(Mine())):
        assert (list(loader), loader.timeout, loader.transform) == ([1], 7, "mine")


def test_a_subclass_may_pass_up_a_wrapper_and_keep_the_collator_that_is_inside():
    class Wrapping(DataLoader):
        def __init__(self, collate_fn):
            super().__init__([1, 2], 2, collate_fn=lambda examples: self.collate_fn(examples) + 100)
            self.collate_fn = collate_fn

    loader = Wrapping(sum)
    assert list(loader) == [103]
    loader.collate_fn = max
    assert list(loader) == [2]


def test_threads_warn_that_they_may_read_only_one_workers_part():
    class Split:
        local = threading.local()

        def __iter__(self):
            return iter(range(self.local.worker, 6, 2))

    def init(worker):
        Split.local.worker = worker

    with pytest.warns(RuntimeWarning, match="only one part.*processes=True") as caught:
        assert read(DataLoader(Split(), 9, num_workers=2, worker_init_fn=init)) == [[0, 2, 4]]
    assert [warning.filename for warning in caught] == [__file__]


BAD_CALLS = {
    "must be a torch.Generator": lambda: DataLoader([1], generator=np.random.default_rng()),
    "A dataset needs": lambda: DataLoader(3),
    "batch_size must": lambda: DataLoader([1], 0),
    r"Pipeline\(dataset\).shuffle": lambda: DataLoader(itertools.count(), shuffle=True),
    "shuffle and sampler each": lambda: DataLoader([1], shuffle=True, sampler=[0]),
    "Leave batch_size out": lambda: DataLoader([1], 2, batch_sampler=[[0]]),
    "need a batch_size": lambda: DataLoader([1], batch_sampler=[[0]], pad_last=True),
    "timeout needs a thread": lambda: DataLoader([1], timeout=1),
    "prefetch_factor": lambda: DataLoader([1], prefetch_factor=0),
    "hosts must be": lambda: DataLoader([1], hosts=2),
    "without a worker_init_fn": lambda: DataLoader([1], worker_init_args=[()]),
    "each of the 2 workers": lambda: DataLoader(
        [1], num_workers=2, worker_init_fn=print, worker_init_args=[()]
    ),
    "Pass worker_recv_fn": lambda: DataLoader([1]).send_to_worker(1),
    r"dataset\[1\] has 1 rows": lambda: ArrayDataset(([1, 2], [1])),
    r"dataset\['name'\] is a list": lambda: ArrayDataset({"x": [1, 2], "name": ["a"]}),
}


@pytest.mark.parametrize(("message", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_a_bad_argument_fails_at_the_call(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
