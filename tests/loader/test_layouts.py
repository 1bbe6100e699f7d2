"""Hosts that never talk to each other give a global batch one layout, or raise."""

import jax
import numpy as np
import pytest

from prefetch import DataLoader, Hosts

ONE_SHAPE = np.ones(2)


def on_two_hosts(dataset, **options):
    return [DataLoader(dataset, 4, hosts=Hosts(i, 2), **options) for i in range(2)]


class Records:
    def __init__(self, make):
        self.make = make
        self.reads = []
        self.epoch = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads.append(index)
        return self.make(index, self.epoch)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([1, 2, 0.5, 1.5], r"float32\[2\] here and int32\[2\] in a batch of"),
        ([[1], [1], [1, 2], [1, 2]], r"\[2, 2\] here"),
        ([{"a": 1, "b": b} for b in (1, 1, None, None)], r"batch\['b'\] is no array"),
    ],
)
def test_a_host_whose_layout_differs_raises(records, message):
    first, second = on_two_hosts(records)
    list(first)
    placed = second.pad_and_mask(2).prefetch_to_device(sharding=jax.devices()[0])
    for pipeline in second, second.repeat().prefetch(), placed.map(lambda batch: batch):
        with pytest.raises(ValueError, match=f"All hosts need.*{message}.*Pad"):
            next(iter(pipeline))
    assert len(list(second.prefetch().map(lambda batch: ONE_SHAPE).prefetch())) == 1


def test_narrower_dtypes_are_widened():
    batches = [next(iter(loader)) for loader in on_two_hosts([0.5, 1.5, 1, 2])]
    assert [batch.dtype.kind for batch in batches] == ["f", "f"]
    assert np.concatenate(batches).tolist() == [0.5, 1.5, 1, 2]


@pytest.mark.parametrize("workers", [0, 3])
def test_a_host_reads_and_collates_no_other_hosts_rows(workers):
    calls = []

    def to_longest(lengths):
        calls.append(lengths)
        return np.ones((len(lengths), max(lengths)))

    dataset = Records(lambda index, epoch: index + 1)
    _, loader = on_two_hosts(dataset, collate_fn=to_longest, num_workers=workers, processes=False)
    list(loader.map(lambda batch: np.resize(batch, (2, 40))))
    assert sorted(dataset.reads) == [0, *(index for index in range(40) if index % 4 > 1)]
    assert len(calls) == 10 + 1


def test_the_shared_record_is_read_once_for_a_loader():
    dataset = Records(lambda index, epoch: index)
    _, loader = on_two_hosts(dataset)
    for _ in range(3):
        list(loader)
    assert dataset.reads.count(0) == 1


def test_a_layout_may_change_with_the_epoch():
    dataset = Records(lambda index, epoch: np.ones(epoch + 1))
    _, loader = on_two_hosts(dataset)
    for dataset.epoch in range(3):
        assert {batch.shape for batch in loader} == {(2, dataset.epoch + 1)}


def test_without_a_layout_batch_a_hosts_own_batches_must_match():
    def distinct(examples):
        assert len(set(examples)) == len(examples)
        return np.ones((len(examples), max(examples) // 8))

    assert len(list(on_two_hosts(range(8), collate_fn=distinct)[1])) == 2
    with pytest.raises(ValueError, match="All hosts need"):
        list(on_two_hosts(range(12), collate_fn=distinct)[1])


def test_the_layout_batch_serves_a_host_with_no_real_rows():
    calls = []

    def collate(examples):
        calls.append(examples)
        return {"x": np.array(examples)}

    _, loader = on_two_hosts(range(1, 6), collate_fn=collate, pad_last=True)
    assert [batch["mask"].tolist() for batch in loader] == [[1, 1], [0, 0]]
    assert sorted(calls) == [[1, 1], [3, 4]]
