import collections
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import data

import prefetch
from prefetch import DataLoader, Pipeline
from tests import support
from tests.support import plain, read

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


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_gives_what_torchs_does(call, workers):
    ours = DataLoader(**call(), num_workers=workers, pin_memory=True, persistent_workers=True)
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
        with pytest.raises(ValueError, match="RandomSampler draws"):
            iter(pipeline).state()
        with pytest.warns(RuntimeWarning, match="after torch's RandomSampler, so it freezes"):
            pipeline.cache()
    assert iter(Pipeline(data.DataLoader(TENSORS))).state()["epoch"] == 0


def test_a_generator_gives_the_seed():
    loader = DataLoader(TENSORS, 11, True, generator=torch.Generator().manual_seed(2**63 + 5))
    assert read(loader) == read(DataLoader(TENSORS, 11, True, seed=2**63 + 5))
    with pytest.raises(ValueError, match="seed and generator"):
        DataLoader(TENSORS, seed=1, generator=seeded())
    with pytest.raises(ValueError, match='not "auto"'):
        DataLoader(Counting(), num_workers="auto", processes=True)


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

    with pytest.warns(RuntimeWarning, match="copy=True"):
        list(prefetch.py_prefetch(source))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for stream in (
            prefetch.py_prefetch(source, copy=True),
            prefetch.prefetch_to_device(source),
        ):
            assert [float(batch.max()) for batch in list(stream)] == list(range(6))
