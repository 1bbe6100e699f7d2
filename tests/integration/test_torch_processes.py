"""torch's own datasets and habits, on worker processes. Each worker takes seconds to import it."""

import importlib
import random

import datasets
import h5py
import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

from prefetch import ArrayDataset, DataLoader, Pipeline
from tests import light
from tests.light import Computed
from tests.support import read, via_json


def test_datasets_that_threads_get_wrong(tmp_path):
    class Lazy(data.Dataset):
        file = store = None

        def __init__(self):
            self.pixels = torch.full((40, 2000), 255.0)

        def __len__(self):
            return 40

        def __getitem__(self, i):
            self.file = self.file or open(tmp_path / "bytes", "rb")  # noqa: SIM115
            self.store = self.store or h5py.File(tmp_path / "store.h5")
            self.file.seek(i)
            x = self.pixels[i]
            x /= 255
            seed = np.random.randint(2**31)
            torch.manual_seed(seed)
            image = torch.rand(3)
            torch.manual_seed(seed)
            return self.file.read(1)[0], x, image, torch.rand(3), self.store["names"][i]

    (tmp_path / "bytes").write_bytes(bytes(range(40)))
    with h5py.File(tmp_path / "store.h5", "w") as store:
        store["names"] = [f"n{i}" for i in range(40)]
    loader = DataLoader(Lazy(), 40, num_workers=2, multiprocessing_context="spawn")
    for _ in range(2):
        ((read_, x, image, mask, names),) = loader
        assert read_.tolist() == [*range(40)] and names == [f"n{i}".encode() for i in range(40)]
        assert (x == 1).all() and np.array_equal(image, mask) and len(np.unique(image)) == 120


def test_an_hdf5_file_that_a_worker_cannot_open_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "TRUE")
    with h5py.File(tmp_path / "store.h5", "w") as store:
        store["x"] = np.arange(4)
        loader = DataLoader(ArrayDataset(store["x"]), 4, processes=True)
        with pytest.raises(OSError, match=r"open for writing.*Close it"):
            list(loader)
    assert read(loader) == [[0, 1, 2, 3]]
    (tmp_path / "store.h5").unlink()
    with pytest.raises(OSError, match="It has gone"):
        list(loader)


def test_torch_is_seeded_for_each_record_even_if_the_record_imports_it():
    def draw(i):
        import torch

        return i, torch.rand(()).item()

    def by_index(loader):
        return {i: x for batch in read(loader) for i, x in zip(*batch)}

    late = DataLoader(Computed(8, draw), 8, processes=True)
    subset = data.Subset(data.Subset(Computed(8, draw), range(8)), range(8))
    early = DataLoader(subset, 3, shuffle=True, num_workers=2, processes=True)
    epochs = [by_index(late), by_index(late)]
    assert [by_index(early), by_index(early)] == epochs
    assert len({x for epoch in epochs for x in epoch.values()}) == 16


def test_worker_info_settings_and_collators_are_as_in_torch():
    def init(worker):
        info = data.get_worker_info()
        assert info.id == worker and torch.initial_seed() == info.seed
        info.dataset.started = True

    class Records(data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, i):
            assert self.started and data.get_worker_info().num_workers == 2
            assert torch.get_num_threads() == 1
            return torch.ones(1 + i % 3, 2) * i

    def collate(examples):
        stacked = data.default_collate([x[0] for x in examples])
        assert not stacked.is_shared() and data.get_worker_info()  # Not in /dev/shm.
        packed = torch.nn.utils.rnn.pack_sequence(examples, enforce_sorted=False)
        return stacked, packed, torch.eye(2).to_sparse(), stacked.bfloat16()

    loader = DataLoader(
        Records(), 3, num_workers=2, processes=True, worker_init_fn=init, collate_fn=collate
    )
    torch.set_default_dtype(torch.float64)
    try:
        _, (stacked, packed, sparse, small) = loader
    finally:
        torch.set_default_dtype(torch.float32)
    assert stacked.dtype == np.float64 and stacked[:, 0].tolist() == [3, 4, 5]
    assert torch.nn.utils.rnn.pad_packed_sequence(packed)[1].tolist() == [1, 2, 3]
    assert torch.equal(sparse.to_dense().float(), torch.eye(2)) and small.dtype.name == "bfloat16"


def test_tensors_go_to_a_map_and_come_back_as_tensors():
    whole = torch.arange(60_000.0).reshape(200, 300)
    tensors = [
        whole.T,
        whole[5, 7],
        whole[:0],
        whole > 9,
        whole.bfloat16()[::2],
        whole.flatten().unfold(0, 50, 1),
        torch.ones(3, requires_grad=True),
    ]
    pipeline = Pipeline(list(enumerate(tensors))).map(
        lambda x: (x[1], tensors[x[0]]), processes=True
    )
    for copies, tensor in zip(pipeline, tensors, strict=True):
        for each in copies:
            assert each.dtype == tensor.dtype and torch.equal(each, tensor)
            assert each.requires_grad == tensor.requires_grad


def shards():
    class Shards(data.IterableDataset):
        """Worker 0 has 7 items, and worker 1 has 3."""

        epoch = 0
        split = True
        fail_at = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            worker = data.get_worker_info().id if self.split else 0
            for i in range(7 - 4 * worker):
                if (worker, i) == self.fail_at:
                    raise KeyError(i)
                yield 100 * self.epoch + 10 * worker + i

    return Shards()


@pytest.mark.filterwarnings("ignore:os.fork")
def test_each_worker_reads_its_own_copy_of_an_iterable_dataset_in_torchs_order():
    dataset = shards()
    loader = DataLoader(dataset, 2, num_workers=2, processes=True)
    expected = [[0, 1], [10, 11], [2, 3], [12], [4, 5], [6]]
    assert (
        read(loader) == expected == [x.tolist() for x in data.DataLoader(dataset, 2, num_workers=2)]
    )

    later = [[x + 300 for x in batch] for batch in expected]
    for done in range(7):
        stream = loader.iterate(epoch=3)
        assert read(stream, done) == later[:done]
        state = via_json(stream.state())
        stream.close()
        dataset.set_epoch(0)
        assert read(loader.iterate(state)) == later[done:]
    with pytest.raises(ValueError, match="num_workers"):
        DataLoader(dataset, 2, num_workers=3, processes=True).iterate(state)

    dataset.fail_at = (1, 2)
    stream = loader.iterate(epoch=3)
    assert read(stream, 3) == later[:3]
    with pytest.raises(KeyError):
        next(stream)

    dataset.fail_at = None
    dataset.split = False
    with pytest.warns(RuntimeWarning, match="same items") as caught:
        assert len(read(loader)) == 8
    assert len(caught) == 1

    dataset.split = True
    loader.drop_last = True
    assert read(loader.iterate(epoch=3)) == [batch for batch in later if len(batch) == 2]


def test_persistent_copies_of_an_iterable_dataset_are_told_the_epoch_and_draw_anew():
    loader = DataLoader(
        shards(),
        None,
        processes=True,
        persistent_workers=True,
        transform=lambda x, rng: (x, rng.random(), random.random()),
    )
    items = read(loader.repeat(2))
    assert [x for x, *_ in items] == [*range(7), *range(100, 107)]
    assert len({draw for _, *draws in items for draw in draws}) == 28
    assert read(loader.iterate(epoch=1)) == items[7:]


def shuffled_by(library, init):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            items = list(range(20))
            importlib.import_module(library).shuffle(items)
            return iter(items)

    return DataLoader(Shuffled(), 2, processes=True, persistent_workers=True, worker_init_fn=init)


def stopped(stream, count):
    """Its first batches, and the state after them."""
    with stream:
        return read(stream, count), via_json(stream.state())


@pytest.mark.parametrize(
    ("library", "init"), [("numpy.random", abs), ("random", lambda worker: np.random.seed(worker))]
)
def test_persistent_copies_resume_exactly_if_init_leaves_their_generator_alone(library, init):
    loader = shuffled_by(library, init)
    first, second = read(loader), read(loader)
    seen, state = stopped(loader.iterate(epoch=1), 4)
    assert seen + read(loader.iterate(state)) == second != first


def test_a_generator_that_init_has_seeded_runs_on_and_a_resume_says_so():
    loader = shuffled_by("random", lambda _: random.seed(7))
    expected = random.Random(7)
    for _ in range(2):
        items = list(range(20))
        expected.shuffle(items)
        assert np.concatenate(list(loader)).tolist() == items
    for pipeline in (loader, loader.shuffle(100, seed=0)):
        _, state = stopped(pipeline.iterate(epoch=2), 4)
        with pytest.warns(RuntimeWarning, match="may lose and repeat.*from random,") as caught:
            read(pipeline.iterate(state))
        assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_datapipe_is_split_as_in_torch():
    pipe = IterableWrapper(range(9)).sharding_filter()
    expected = [x.tolist() for x in data.DataLoader(pipe, 3, num_workers=2)]
    assert read(DataLoader(pipe, 3, num_workers=2, processes=True)) == expected


def test_the_copies_of_a_datapipe_shuffle_alike_and_anew_each_epoch():
    pipe = IterableWrapper(range(20)).shuffle().sharding_filter().map(lambda x: x + 1)
    loader = DataLoader(pipe, None, num_workers=2, processes=True, persistent_workers=True)
    first, second = read(loader), read(loader)
    assert sorted(first) == sorted(second) == [*range(1, 21)] and first != second
    seen, state = stopped(loader.iterate(epoch=1), 5)
    assert seen + read(loader.iterate(state)) == second


def test_hugging_faces_datasets():
    table = datasets.Dataset.from_dict({"x": range(12), "text": list("abcdefghijkl")})
    assert read(DataLoader(table, 5, True, processes=True)) == read(DataLoader(table, 5, True))
    shuffled = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=3)
    loader = DataLoader(shuffled, 6, num_workers=2, processes=True, persistent_workers=True)
    first, second = (
        np.concatenate([batch["x"] for batch in loader.repeat(2)]).reshape(2, 12).tolist()
    )
    assert sorted(first) == sorted(second) == [*range(12)] and first != second


def test_a_copy_of_an_iterable_dataset_may_skip_records_but_not_crash():
    class Flaky(data.IterableDataset):
        crashes = False

        def __iter__(self):
            self.numbers = iter(range(6))
            return self

        def __next__(self):
            number = next(self.numbers)
            if number == 3 and self.crashes:
                light.get_killed()
            return 12 // (number - 1)

    loader = DataLoader(Flaky(), 2, processes=True, max_errors=1)
    stream = iter(loader)
    assert read(stream, 2) == [[-12], [12, 6]]
    assert read(loader.iterate(stream.state())) == read(stream) == [[4, 3]]
    Flaky.crashes = True
    with pytest.raises(RuntimeError, match="SIGKILL on a record of its copy"):
        list(loader)
