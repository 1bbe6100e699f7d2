import threading
import warnings

import numpy as np
import pytest

from prefetch import DataLoader
from tests import support
from tests.light import Computed
from tests.loader.support import Records, workers
from tests.support import read


class Refilling:
    def __init__(self, how, meet=lambda: None):
        self.how, self.meet = how, meet
        self.buffers, self.record = np.zeros((3, 4)), {}

    def __len__(self):
        return 60

    def __getitem__(self, i):
        if self.how == "dict":
            self.record["x"] = np.full(4, i)
            return self.record
        buffer = self.buffers[i % 3 if self.how == "ring" else 0]
        buffer[:] = i
        self.meet()
        return {"x": buffer[:]}


class RefillingInBulk(Refilling):
    def __getitems__(self, indices):
        return [self[i] for i in indices]


@workers
@pytest.mark.parametrize("how", ["array", "ring", "dict"])
def test_a_dataset_that_refills_one_buffer_gives_each_its_own_row(how, workers, caplog):
    loader = DataLoader(Refilling(how), 12, num_workers=workers)
    for _ in range(2):
        assert [row for batch in read(loader) for row in batch["x"]] == [[i] * 4 for i in range(60)]
    assert "read one at a time" in caplog.text
    caplog.clear()
    list(loader)
    assert not caplog.text  # The finding is the loader's, for good.


def test_a_ring_that_outlasts_a_batch_is_left_alone(caplog):
    assert np.ravel(
        read(DataLoader(Refilling("ring"), 3).map(lambda b: b["x"][:, 0]))
    ).tolist() == [*range(60)]
    assert not caplog.text


@pytest.mark.parametrize(("size", "transform"), [(4, None), (1, None), (4, lambda x, _: x)])
def test_a_buffer_that_all_workers_refill_at_once_gives_the_right_rows_or_warns(size, transform):
    barrier, arrivals = threading.Barrier(4, timeout=support.LIMIT), iter(range(4))
    dataset = Refilling("array", lambda: next(arrivals, None) is not None and barrier.wait())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = read(DataLoader(dataset, size, num_workers=4, transform=transform))
    rows = [row[0] for batch in batches for row in batch["x"]]
    assert rows[32:] == list(range(32, 60))
    assert rows == list(range(60)) or "may be wrong" in str(caught[0].message)


def test_a_refilled_example_that_reaches_the_loop_as_it_is_warns_and_is_then_copied():
    with pytest.warns(RuntimeWarning, match="delivered may be wrong. Return a new array"):
        examples = list(DataLoader(Refilling("array"), None))
    assert [example["x"].max() for example in examples[1:]] == list(range(1, 60))


def test_a_buffer_for_each_thread_is_read_side_by_side_through_a_transform(caplog):
    local = threading.local()
    barrier = threading.Barrier(4, timeout=support.LIMIT)
    reads = []

    def fill(i):
        buffer = vars(local).setdefault("buffer", np.zeros(3))
        buffer[:] = i
        reads.append(i)
        barrier.wait()
        return buffer

    loader = DataLoader(Computed(80, fill), 1, num_workers=4, transform=lambda x, _: x + 1)
    assert [batch.max() for batch in loader] == list(range(1, 81))
    assert sorted(reads) == list(range(80)) and not caplog.text


def test_a_shared_array_that_the_loop_changes_between_batches_is_no_refill(caplog):
    dataset = Sharing(40)
    dataset.constant = np.zeros(3)
    for step, batch in enumerate(DataLoader(dataset, 8)):
        assert (batch["constant"] == step).all()
        dataset.constant += 1
    assert dataset.reads == list(range(40)) and not caplog.text


def test_a_buffer_that_is_refilled_with_the_same_at_first_is_still_noticed():
    class ByClass(Refilling):
        def __getitem__(self, i):
            return super().__getitem__(i // 25)

    batches = DataLoader(ByClass("array"), 10)
    assert [x for batch in batches for x in batch["x"][:, 0]] == [i // 25 for i in range(60)]


def test_a_refill_of_a_single_element_is_noticed():
    class OneHot(Refilling):
        def __getitem__(self, i):
            self.row[:] = np.arange(5000) == 10 * i + 1
            return self.row

        row = np.zeros(5000)

    assert next(iter(DataLoader(OneHot("array"), 4))).argmax(axis=1).tolist() == [1, 11, 21, 31]


class Sharing(Records):
    constant = np.ones(3)

    def __getitem__(self, i):
        return {**super().__getitem__(i), "constant": self.constant}


class SharingInBulk(Sharing):
    def __getitems__(self, indices):
        return [{**self[i], "own": np.array(i)} for i in indices]


@pytest.mark.parametrize("kind", [Sharing, SharingInBulk])
def test_a_constant_that_every_record_shares_costs_no_extra_read(kind):
    dataset = kind(40)
    list(DataLoader(dataset, 8))
    assert dataset.reads == list(range(40))


@pytest.mark.parametrize("size", [1, 3])
def test_a_dataset_that_refills_a_buffer_on_one_thread_is_read_once_for_each_record(size):
    frames, buffer = iter(range(30)), np.zeros(1)

    def next_frame(_):
        buffer[:] = next(frames)
        return buffer

    assert np.ravel(list(DataLoader(Computed(30, next_frame), size))).tolist() == list(range(30))


def test_an_index_that_comes_twice_is_not_taken_for_a_refill():
    rows = np.zeros((400, 1))
    dataset = Computed(400, lambda i: np.add(rows[i], 1, out=rows[i]))
    list(DataLoader(dataset, 3, sampler=np.array([300, 301, 300]).tolist()))
    assert rows[300:302].tolist() == [[2], [1]]


@pytest.mark.parametrize("classes", [1, 2])
def test_rows_of_a_table_that_examples_share_are_not_taken_for_a_refill(classes):
    table = np.eye(2)

    class OnlyInBulk(Records):
        def __getitem__(self, i):
            self.reads.append(i)
            raise NotImplementedError

        def __getitems__(self, indices):
            return [(i, table[i % classes]) for i in indices]

    dataset = OnlyInBulk(8)
    assert [ids.tolist() for ids, _ in DataLoader(dataset, 4)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert dataset.reads == []


def test_calls_of_getitems_run_side_by_side_from_the_first():
    barrier = threading.Barrier(4, timeout=support.LIMIT)

    class Meeting(Records):
        def __getitems__(self, indices):
            barrier.wait()
            return indices

    assert read(DataLoader(Meeting(8), 1, num_workers=4)) == [[i] for i in range(8)]


@pytest.mark.parametrize("how", ["array", "ring", "dict"])
def test_a_refill_in_bulk_is_noticed_at_the_second_batch(how):
    with pytest.warns(RuntimeWarning, match="refills an example.*delivered may be wrong"):
        _, *later = DataLoader(RefillingInBulk(how), 12)
    assert [x for batch in later for x in batch["x"][:, 0]] == list(range(12, 60))


def test_a_transform_that_refills_one_array_warns_and_a_constant_does_not():
    buffer = np.zeros(1)

    def refill(index, _):
        buffer[:] = index
        return {"x": buffer}

    with pytest.warns(RuntimeWarning, match=r"transform overwrote item\['x'\]") as caught:
        list(DataLoader(range(8), 4, transform=refill))
    assert len(caught) == 1
    with pytest.warns(RuntimeWarning, match="transform overwrote"):
        list(DataLoader(range(8), 1, transform=refill, num_workers=1))
    assert read(DataLoader([6, 7], 1, transform=refill)) == [{"x": [[6]]}, {"x": [[7]]}]
    assert read(DataLoader(range(2), 2, transform=lambda *_: buffer)) == [[[7], [7]]]
