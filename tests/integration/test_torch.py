import collections
import importlib
import itertools
import random
import warnings

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn.utils import rnn
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import prefetch
from prefetch import DataLoader, Pipeline, to_device
from prefetch._interop import dlpack
from tests import light, support
from tests.integration.support import DEVICE, STREAMED, Counted
from tests.light import Computed
from tests.stages.support import run_for
from tests.support import plain, read, via_json


@pytest.mark.cpu_backend
def test_a_tensor_is_exported_with_its_own_gpu_current(monkeypatch):
    current = [0]

    def exchange(index):
        before, current[0] = current[0], index
        return before

    class OnSecondGpu(torch.Tensor):
        is_cuda = True
        device = torch.device("cuda:1")

        def get_device(self):
            return 1

    def from_dlpack(tensor):
        tensor.__dlpack__(stream=-1)
        return jax.numpy.asarray(tensor.as_subclass(torch.Tensor).numpy())

    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.numpy, "from_dlpack", from_dlpack)
    tensor = torch.arange(3.0).as_subclass(OnSecondGpu)
    with pytest.raises(BufferError, match="different CUDA device"):
        from_dlpack(tensor)
    assert plain(to_device(tensor, sharding=jax.devices()[0])) == [0, 1, 2] and current == [0]


Example = collections.namedtuple("Example", "x y")
TENSORS = data.TensorDataset(torch.arange(22.0).reshape(11, 2), torch.arange(11))


class Mixed(data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, i):
        return {
            "numbers": Example(i, i / 2),
            "flag": i > 3,
            "numpy": (np.full((2, 2), i, np.uint8), np.float32(i)),
            "tensors": [torch.full((2,), i, dtype=torch.float16), torch.tensor(i)],
            "name": f"n{i}",
        }


class Counting(data.IterableDataset):
    """It rewinds and returns itself, as torch allows."""

    def __iter__(self):
        self.numbers = iter(range(11))
        return self

    def __next__(self):
        return {"x": torch.tensor([next(self.numbers)])}


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert type(ours) is np.ndarray
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b)
    else:
        assert ours == theirs


def seeded():
    return torch.Generator().manual_seed(0)


CALLS = {
    "map-style": lambda: {"dataset": Mixed(), "batch_size": 4},
    "defaults": lambda: {"dataset": TENSORS},
    "drop_last": lambda: {"dataset": TENSORS, "batch_size": 4, "drop_last": True},
    "unbatched": lambda: {"dataset": TENSORS, "batch_size": None},
    "iterable": lambda: {"dataset": Counting(), "batch_size": 4},
    "Subset": lambda: {"dataset": data.Subset(Mixed(), [9, 2, 5]), "batch_size": 2},
    "ConcatDataset": lambda: {"dataset": TENSORS + TENSORS, "batch_size": 8},
    "collate_fn": lambda: {"dataset": Mixed(), "batch_size": 4, "collate_fn": data.default_collate},
    "RandomSampler": lambda: {
        "dataset": TENSORS,
        "batch_size": 4,
        "sampler": data.RandomSampler(TENSORS, generator=seeded()),
    },
    "WeightedRandomSampler": lambda: {
        "dataset": TENSORS,
        "sampler": data.WeightedRandomSampler([1.0] * 11, 7, generator=seeded()),
    },
    "batch_sampler": lambda: {
        "dataset": Mixed(),
        "batch_sampler": data.BatchSampler(range(7), 3, False),
    },
    "batches as indices": lambda: {
        "dataset": TENSORS,
        "batch_size": None,
        "sampler": data.BatchSampler(range(7), 3, False),
    },
}


@pytest.mark.subprocess
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_gives_what_torchs_does(call, workers):
    ours = DataLoader(
        **call(), num_workers=workers, pin_memory=True, persistent_workers=True, processes=False
    )
    theirs = data.DataLoader(**call())
    for _ in range(2):
        assert_same(list(ours), list(theirs))
    assert ours.batch_size == theirs.batch_size
    assert isinstance(ours.dataset, Counting) or len(ours) == len(theirs)


def test_a_seeded_sampler_resumes_and_a_random_one_says_that_it_cannot():
    loader = DataLoader(TENSORS, 2, sampler=data.DistributedSampler(TENSORS, 1, 0))
    loader.sampler.set_epoch(3)
    stream = iter(loader)
    next(stream)
    assert read(loader.iterate(stream.state())) == read(stream)
    random = data.RandomSampler(TENSORS)
    for pipeline in (
        DataLoader(TENSORS, sampler=random),
        DataLoader(TENSORS, batch_sampler=data.BatchSampler(random, 2, False)),
        Pipeline(data.DataLoader(TENSORS, shuffle=True)),
    ):
        with pytest.raises(ValueError, match="RandomSampler uses an RNG"):
            iter(pipeline).state()
    assert iter(Pipeline(data.DataLoader(TENSORS))).state()["epoch"] == 0


@pytest.mark.subprocess
def test_a_generator_gives_the_seed():
    loader = DataLoader(TENSORS, 11, True, generator=torch.Generator().manual_seed(2**63 + 5))
    assert read(loader) == read(DataLoader(TENSORS, 11, True, seed=2**63 + 5))
    with pytest.raises(ValueError, match="seed and generator"):
        DataLoader(TENSORS, seed=1, generator=seeded())
    with pytest.raises(ValueError, match='not "auto"'):
        DataLoader(Counting(), num_workers="auto", processes=True)


@pytest.mark.subprocess
@pytest.mark.parametrize("workers", [0, 2])
def test_a_collator_may_return_what_only_torch_can_use(workers):
    def collate(examples):
        x = torch.stack([x for x, _ in examples])
        return torch.nn.utils.rnn.pack_sequence(list(x)), x.to_sparse(), x

    ((packed, sparse, x),) = DataLoader(TENSORS, 11, collate_fn=collate, num_workers=workers)
    assert torch.nn.utils.rnn.pad_packed_sequence(packed, True)[0].tolist() == x.tolist()
    assert sparse.to_dense().tolist() == x.tolist() and type(x) is np.ndarray


def test_torchs_loader_is_a_source():
    pipeline = Pipeline(data.DataLoader(TENSORS, 8)).pad_and_mask(8).shard().prefetch_to_device()
    rows = [prefetch.unpad(batch, mask) for batch, mask in pipeline.repeat(2)]
    assert np.concatenate([y for _, y in rows]).tolist() == list(range(11)) * 2
    assert len(pipeline) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_are_arrays(dtype):
    tensor = torch.arange(6, dtype=getattr(torch, dtype)).reshape(2, 3).T.requires_grad_()
    placed = prefetch.to_device(prefetch.pad_and_mask({"x": tensor}, 8), sharding=jax.devices()[0])[
        "x"
    ]
    assert placed.dtype == jnp.dtype(dtype) and plain(placed[:3]) == tensor.tolist()
    assert prefetch.Collate()(list(tensor)).dtype == jnp.dtype(dtype)


def test_tensors_that_differ_from_the_first_are_collated_exactly():
    first = torch.ones(2, dtype=torch.uint8)
    assert prefetch.Collate()([first, torch.tensor([-1, 300])]).tolist() == [[1, 1], [-1, 300]]
    learnt = torch.zeros(2, requires_grad=True)
    assert prefetch.Collate()([first.float(), learnt]).tolist() == [[1, 1], [0, 0]]
    with pytest.raises(ValueError, match="cannot be stacked"):
        prefetch.Collate()([first, first[:1]])


def test_a_refilled_tensor():
    def source():
        buffer = torch.zeros(support.DEVICES, 16)
        for i in range(6):
            yield buffer.fill_(i)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for stream in (
            prefetch.py_prefetch(source),
            prefetch.py_prefetch(source, copy=True),
            prefetch.prefetch_to_device(source),
        ):
            assert [float(batch.max()) for batch in list(stream)] == list(range(6))


@pytest.mark.subprocess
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


@pytest.mark.subprocess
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


@pytest.mark.subprocess
def test_worker_info_settings_and_collators_are_as_in_torch():
    def init(worker):
        info = data.get_worker_info()
        assert info.id == worker and torch.initial_seed() == info.seed
        info.dataset.started = True
        np.random.seed(torch.initial_seed() % 2**32)  # torch's recipe gets no warning.
        random.seed(torch.initial_seed() % 2**32)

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


@pytest.mark.subprocess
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


@pytest.mark.subprocess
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
    for loader.batch_size in (1, 16, 2):
        with pytest.raises(ValueError, match="begin with the same records.*get_worker_info"):
            next(iter(loader))

    dataset.split = True
    loader.drop_last = True
    assert read(loader.iterate(epoch=3)) == [batch for batch in later if len(batch) == 2]


@pytest.mark.subprocess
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


@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("library", "init"), [("numpy.random", abs), ("random", lambda worker: np.random.seed(worker))]
)
def test_persistent_copies_resume_exactly_if_init_leaves_their_generator_alone(library, init):
    loader = shuffled_by(library, init)
    first, second = read(loader), read(loader)
    seen, state = stopped(loader.iterate(epoch=1), 4)
    assert seen + read(loader.iterate(state)) == second != first


@pytest.mark.subprocess
def test_a_generator_that_init_has_seeded_runs_on_and_a_resume_raises():
    loader = shuffled_by("random", lambda _: random.seed(7))
    expected = random.Random(7)
    for _ in range(2):
        items = list(range(20))
        expected.shuffle(items)
        assert np.concatenate(list(loader)).tolist() == items
    for pipeline in (loader, loader.shuffle(100, seed=0)):
        _, state = stopped(pipeline.iterate(epoch=2), 4)
        with pytest.raises(ValueError, match="other records than before.*persistent_workers=False"):
            next(pipeline.iterate(state))
        assert len(read(pipeline.iterate(state, strict=False))) == 6


@pytest.mark.subprocess
def test_copies_that_begin_alike_and_then_differ_or_are_constant_are_read():
    class WithHeader(data.IterableDataset):
        step = 1

        def __iter__(self):
            return iter([0, 0, 0, self.step * (1 + data.get_worker_info().id)])

    loader = DataLoader(WithHeader(), None, num_workers=2, processes=True)
    assert read(loader) == [0] * 6 + [1, 2]
    loader.dataset.step = 0
    assert read(loader) == [0] * 8


@pytest.mark.subprocess
@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_datapipe_is_split_as_in_torch():
    pipe = IterableWrapper(range(9)).sharding_filter()
    expected = [x.tolist() for x in data.DataLoader(pipe, 3, num_workers=2)]
    assert read(DataLoader(pipe, 3, num_workers=2, processes=True)) == expected


@pytest.mark.subprocess
def test_the_copies_of_a_datapipe_shuffle_alike_and_anew_each_epoch():
    pipe = IterableWrapper(range(20)).shuffle().sharding_filter().map(lambda x: x + 1)
    loader = DataLoader(pipe, None, num_workers=2, processes=True, persistent_workers=True)
    first, second = read(loader), read(loader)
    assert sorted(first) == sorted(second) == [*range(1, 21)] and first != second
    seen, state = stopped(loader.iterate(epoch=1), 5)
    assert seen + read(loader.iterate(state)) == second


@pytest.mark.subprocess
@pytest.mark.parametrize("options", [{}, {"processes": True}], ids=["threads", "processes"])
def test_shuffle_switches_that_of_a_datapipe(options):
    ordered = [*range(20)]
    pipe = IterableWrapper(ordered).shuffle()
    assert read(DataLoader(pipe, None)) != ordered
    assert read(DataLoader(pipe, None, False)) == [*data.DataLoader(pipe, None, False)] == ordered
    loader = DataLoader(pipe, None, True, **options)
    first, second = read(loader), read(loader)
    assert sorted(first) == sorted(second) == ordered and ordered != first != second
    seen, state = stopped(loader.iterate(epoch=1), 5)
    assert seen + read(loader.iterate(state)) == second
    loader.shuffle = False
    assert read(loader) == ordered


def test_a_datapipe_with_no_shuffle_is_given_one():
    with pytest.warns(UserWarning, match="Adding one at the end"):
        items = read(DataLoader(IterableWrapper(range(20)), None, shuffle=True))
    assert items != sorted(items) == [*range(20)]


@pytest.mark.subprocess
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


def test_packed_and_sparse_tensors_stay_on_the_host_only_by_name():
    special = {
        "packed": rnn.pack_sequence([torch.ones(2), torch.ones(1)]),
        "sparse": torch.eye(2).to_sparse(),
    }
    loader = DataLoader(range(2), 2, collate_fn=lambda x: {"y": torch.tensor(x), **special})
    with pytest.raises(TypeError, match="PackedSequence, which cannot be placed"):
        list(loader.pad_and_mask(8).shard().prefetch_to_device())
    (batch,) = loader.pad_and_mask(8).shard().prefetch_to_device(on_host=list(special))
    assert all(type(batch[name]) is type(value) for name, value in special.items())
    (copied,) = Pipeline([special], copy=True)
    assert isinstance(copied["packed"], rnn.PackedSequence) and copied["sparse"].is_sparse
    assert copied["packed"].data.data_ptr() != special["packed"].data.data_ptr()


def test_pad_last_with_torchs_collators():
    sequences = [torch.full((n,), n) for n in (1, 2, 3)]

    def run(collate):
        return next(iter(Pipeline(sequences).batch(4, collate_fn=collate, pad_last=True)))

    tokens, mask = run(lambda examples: rnn.pad_sequence(examples[::-1], batch_first=True))
    assert isinstance(tokens, torch.Tensor) and tokens[:, 0].tolist() == [3, 2, 1, 1]
    assert mask.tolist() == [1, 1, 1, 0]
    with pytest.raises(ValueError, match="packed.*collate_fn=list"):
        run(lambda examples: rnn.pack_sequence(examples, enforce_sorted=False))


def test_unbatch_of_torchs_batches_gives_the_examples_or_raises():
    pairs = [(np.full(2, i), np.full(2, -i)) for i in range(4)]
    expected = [[[i, i], [-i, -i]] for i in range(4)]

    def examples(batches):
        return [[np.asarray(x).tolist() for x in pair] for pair in batches.unbatch()]

    default = Pipeline(data.DataLoader(pairs, 2))
    assert examples(default) == examples(default.prefetch().repeat(1)) == expected
    assert examples(DataLoader(pairs, 2, collate_fn=data.default_collate)) == expected
    assert examples(Pipeline(data.DataLoader(pairs, 2, collate_fn=lambda x: x))) == expected
    texts = Pipeline(data.DataLoader([("a", "b"), ("c", "d")], 2))
    assert list(texts.unbatch()) == [["a", "b"], ["c", "d"]]
    wrapped = data.DataLoader(pairs, 2, collate_fn=lambda x: data.default_collate(x))
    for unknown in Pipeline(wrapped), default.map(lambda batch: [x.numpy() for x in batch]):
        with pytest.raises(ValueError, match=r"map\(tuple\)"):
            examples(unknown)
        assert examples(unknown.map(tuple)) == expected


BASE = torch.arange(24.0).reshape(4, 6)
KINDS_OF_TENSOR = {
    "plain": lambda: BASE.clone(),
    "transposed": lambda: BASE.clone().T,
    "sliced": lambda: BASE.clone()[1:, ::2],
    "expanded": lambda: BASE.clone()[:1].expand(4, 6),
    "with a gradient": lambda: BASE.clone().requires_grad_(),
    "bfloat16": lambda: BASE.bfloat16(),
    "float64": lambda: BASE.double(),
    "int64": lambda: BASE.long(),
    "uint64": lambda: BASE.to(torch.uint64),
    "bool": lambda: BASE > 3,
    "conjugate": lambda: (BASE * 1j).conj(),
    "empty": lambda: BASE.long()[:0],
}


@pytest.mark.parametrize("make", KINDS_OF_TENSOR.values(), ids=KINDS_OF_TENSOR)
def test_the_route_for_a_tensor_on_a_gpu_gives_what_the_one_through_the_host_does(
    make, monkeypatch
):
    tensor = make().cuda() if torch.cuda.is_available() else make()
    expected = to_device(tensor, sharding=DEVICE)
    monkeypatch.setattr(dlpack, "can_import", torch.is_tensor)
    monkeypatch.setattr("prefetch._devices.transfer._on_accelerator", lambda _: True)
    monkeypatch.setattr("prefetch._batch.foreign.to_numpy", None)
    placed = to_device(tensor, sharding=DEVICE)
    tensor.untyped_storage().fill_(0)
    assert placed.dtype == expected.dtype and plain(placed) == plain(expected)


def test_dlpack_alone_would_wrap_and_share_but_the_route_does_neither(monkeypatch):
    monkeypatch.setattr(dlpack, "can_import", torch.is_tensor)
    large = torch.tensor([2**32 + 5])
    assert jnp.from_dlpack(large).tolist() == [5]
    with pytest.raises(ValueError, match="is int64 and holds 4294967301"):
        to_device(large, sharding=DEVICE)
    tensor = torch.zeros(64)
    shared = jnp.from_dlpack(tensor)
    private = dlpack.to_jax(tensor, "tensor")
    tensor += 1
    assert np.asarray(shared).all() and not np.asarray(private).any()


@pytest.mark.parametrize("in_factory", [False, True])
def test_own_state_does_not_excuse_a_random_sampler_of_torchs(in_factory):
    loader = StatefulDataLoader(Counted(), sampler=data.RandomSampler(range(STREAMED)))
    stream = iter(Pipeline((lambda: loader) if in_factory else loader, own_state=True))
    next(stream)
    with pytest.raises(ValueError, match="RandomSampler uses an RNG"):
        stream.state()


def distributed():
    return data.DistributedSampler(range(20), num_replicas=1, rank=0)


WITH_EPOCHS = {
    "stream": (lambda stream_of: stream_of().take(20).shuffle(seed=0), Pipeline),
    "sampler": (lambda _: distributed(), lambda x: DataLoader(range(20), None, sampler=x)),
    "batch sampler": (
        lambda _: distributed(),
        lambda x: DataLoader(
            range(20), batch_sampler=data.BatchSampler(x, 1, False), collate_fn=sum
        ),
    ),
    "torch's loader": (
        lambda _: distributed(),
        lambda x: Pipeline(data.DataLoader(range(20), None, sampler=x)),
    ),
}


@pytest.mark.parametrize(("make", "use"), WITH_EPOCHS.values(), ids=WITH_EPOCHS)
def test_set_epoch_is_reached_by_repeat_and_by_a_resume(make, use, stream_of):
    def order(epoch):
        thing = make(stream_of)
        thing.set_epoch(epoch)
        return list(thing)

    expected = [*itertools.chain(order(0), order(1), order(2))]
    assert order(0) != order(1)
    head, state = run_for(use(make(stream_of)).repeat(3), 25)
    assert head + read(use(make(stream_of)).repeat(3).iterate(state)) == expected
    thing = make(stream_of)
    pipeline = use(thing)
    for epoch in (4, 0, 0):
        thing.set_epoch(epoch)
        assert read(pipeline) == order(epoch)


def nested_by_torch():
    parts = [prefetch.ArrayDataset({"i": np.arange(start, start + 10)}) for start in (0, 50)]
    joined = data.ConcatDataset([parts[0], data.Subset(parts[1], torch.tensor([7, -1, 2]))])
    split, _ = data.random_split(joined, [11, 2], torch.Generator().manual_seed(0))
    return data.ConcatDataset([prefetch.Subset(split, range(1, 11)), parts[1]])


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"num_workers": 2, "processes": True}, marks=pytest.mark.subprocess)],
)
def test_torchs_subsets_and_joins_are_gathered(options, monkeypatch):
    dataset = nested_by_torch()
    expected = read(DataLoader([dataset[i] for i in range(len(dataset))], 6, True))
    monkeypatch.setattr(prefetch.ArrayDataset, "__getitem__", lambda *_: 1 / 0)
    assert read(DataLoader(dataset, 6, True, **options)) == expected


def test_the_indices_of_torchs_subset_may_change_between_passes():
    subset = data.Subset(prefetch.ArrayDataset(np.arange(5)), [0, 1])
    loader = DataLoader(subset, 9)
    assert read(loader) == [[0, 1]]
    subset.indices = [4, 2, 3]
    assert read(loader) == [[4, 2, 3]]


def test_torchs_loader_reads_our_subset():
    dataset = prefetch.Subset(prefetch.ConcatDataset([range(3), range(7, 9)]), [4, 0])
    assert [batch.tolist() for batch in data.DataLoader(dataset, 2)] == [[8, 0]]


@pytest.mark.parametrize("subset", [data.Subset, type("Split", (data.Subset,), {})])
def test_a_wrapper_is_not_bypassed_through_torchs_subset(subset):
    class Negated(data.Dataset):
        inner = data.Subset(range(9), [1, 2, 3])

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __getitem__(self, i):
            return -self.inner[i]

    assert read(DataLoader(subset(Negated(), [2, 0]), 2)) == [[-3, -1]]


@pytest.mark.parametrize("pad_last", [False, True])
def test_a_dict_of_tensors_from_a_collator_keeps_its_attributes(pad_last):
    class Tagged(dict):
        pass

    def collate(examples):
        batch = Tagged(x=torch.tensor(examples))
        batch.task = "train"
        return batch

    (batch,) = DataLoader([1, 2], 3, collate_fn=collate, pad_last=pad_last)
    assert (type(batch), type(batch["x"]), batch.task) == (Tagged, np.ndarray, "train")


@pytest.mark.subprocess
def test_a_resumed_stream_of_copies_knows_how_many_batches_are_left():
    class Strided(data.IterableDataset):
        def __len__(self):
            return 10

        def __iter__(self):
            return iter(range(10)[data.get_worker_info().id :: 2])

    loader = DataLoader(Strided(), 1, num_workers=2, processes=True)
    with iter(loader) as stream:
        for left in reversed(range(10)):
            next(stream)
            assert len(loader.iterate(via_json(stream.state()))) == left


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_masked_tensor_is_refused_by_name():
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with pytest.raises(TypeError, match="MaskedTensor, which cannot be placed"):
        list(DataLoader([{"x": masked, "y": 0}] * 8, 8).shard().prefetch_to_device())


def test_cache_keeps_a_tensors_own_rows_and_not_all_that_it_views():
    table = torch.zeros(1000, 4)
    cached = Pipeline([table[0], table[1]]).cache()
    list(cached)
    assert [row.untyped_storage().nbytes() for row in cached] == [16, 16]


def test_a_dataset_within_torchs_wrappers_may_reuse_a_buffer():
    def fill(i, buffer=np.zeros(1, int)):  # noqa: B008
        buffer[:] = i
        return buffer

    class Split(data.Subset):
        pass

    dataset, rows = Computed(3, fill), [[0], [1], [2]]
    assert read(DataLoader(Split(dataset, range(3)), 3)) == [rows]
    assert read(DataLoader(data.StackDataset(x=dataset), 3)) == [{"x": rows}]
    stacked = data.Subset(data.StackDataset(dataset, range(3)), range(3))
    assert [batch[0].tolist() for batch in DataLoader(stacked, 3)] == [rows]
