"""torch's `DataLoader`, pinned where there is an accelerator, with a thread that places batches."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from benchmarks import by_hand, data, devices
from benchmarks.harness import Source

warnings.filterwarnings("ignore", message=r".*(fork\(\)|worker processes in total)")

_PIN = jax.default_backend() == "gpu" and torch.cuda.is_available()


class _Generator(IterableDataset):
    def __init__(self, source: Source) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source())


class _Tensors:
    def __init__(self, arrays: data.Arrays) -> None:
        self._tensors = [torch.from_numpy(arrays.inputs), torch.from_numpy(arrays.labels)]

    def __getitem__(self, indices: Any) -> list[torch.Tensor]:
        return [tensor.index_select(0, torch.from_numpy(indices)) for tensor in self._tensors]


def transfer(source: Source) -> Iterator[Any]:
    loader = DataLoader(_Generator(source), batch_size=None, pin_memory=_PIN)
    return by_hand.on_thread(devices.put(_to_numpy(batch)) for batch in loader)


def gather(arrays: data.Arrays, size: int, threads: int) -> Iterator[Any]:
    """Tensors are gathered on torch's own threads, which spares the trip between processes."""
    dataset: Any = arrays
    indices = data.endless_indices(len(arrays), size)
    if threads:
        dataset = _Tensors(arrays)
    return _placed(DataLoader(dataset, batch_size=None, sampler=indices, pin_memory=_PIN))


def one_by_one(dataset: data.Dataset, size: int) -> Iterator[Any]:
    """Stacking with NumPy is faster than the default collator."""
    collate = None if _PIN else data.stack  # Only tensors are pinned.
    loader = DataLoader(dataset, size, shuffle=True, collate_fn=collate, pin_memory=_PIN)
    return _placed(_repeated(loader))


def split(arrays: Iterable[Any], indices: Any, size: int) -> Iterable[Any]:
    """Each index is an array, so a batch is one gather."""
    subset = Subset(TensorDataset(*map(torch.from_numpy, arrays)), indices)
    batches = torch.randperm(len(subset)).split(size)
    return DataLoader(subset, batch_size=None, sampler=[batch.numpy() for batch in batches])


class Processes:
    """With the default collator, which writes straight to shared memory."""

    def __init__(
        self, dataset: data.Dataset, size: int, workers: int, persistent: bool = True
    ) -> None:
        self._loader = DataLoader(
            dataset,
            size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=persistent and workers > 0,
            pin_memory=_PIN,
        )

    def epoch(self) -> Iterator[Any]:
        return _placed(self._loader)

    def for_ever(self) -> Iterator[Any]:
        return _placed(_repeated(self._loader))


def _repeated(loader: DataLoader) -> Iterator[Any]:
    while True:
        yield from loader


def _to_numpy(batch: Any) -> Any:
    arrays = jax.tree.map(lambda tensor: tensor.numpy(), batch)
    return tuple(arrays) if isinstance(arrays, list) else arrays


def _placed(batches: Iterable[Any]) -> Iterator[Any]:
    return by_hand.on_thread(devices.split_and_put(tuple(batch)) for batch in batches)
