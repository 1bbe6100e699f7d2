"""Datasets and readers. Worker processes import this module, so it needs only NumPy."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

Example = tuple[Any, Any]


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Example: ...


class Arrays:
    """An index gives an example, and an array of indices a gathered batch."""

    def __init__(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        self.inputs = inputs
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Example:
        return self.inputs[index], self.labels[index]


def images(count: int, side: int) -> Arrays:
    """Noise in float32. Every image is different, and has memory of its own."""
    noise = np.random.default_rng(0).random((side, side, 3), np.float32)
    offsets = np.linspace(0, 1, count, dtype=np.float32)
    return Arrays(noise + offsets[:, None, None, None], np.arange(count, dtype=np.int32) % 10)


class Made:
    """Makes each example from its index alone, and labels it with that index."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Example:
        return self.make(int(index)), np.int32(index)

    def make(self, index: int) -> np.ndarray:
        raise NotImplementedError


def churn(seed: int, steps: int) -> int:
    # Small constants only: threads contend for the reference count of any other that they share.
    for i in range(steps):
        seed = (seed * 31 + i) % 251
    return seed


class PurePython(Made):
    def make(self, index: int) -> np.ndarray:
        return np.full(16, churn(index, 5000), np.float32)


class Cheap(Made):
    """602 KB that take almost no time to make."""

    def make(self, index: int) -> np.ndarray:
        return np.full((224, 224, 3), index, np.float32)


class Small(Made):
    """12 KB that take almost no time to make."""

    def make(self, index: int) -> np.ndarray:
        return np.full((32, 32, 3), index, np.float32)


class Flipped(Made):
    """Images of 32 by 32 with a crop and a flip, so that the loader's own cost shows."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self._pixels = np.random.default_rng(0).integers(0, 256, (1024, 40, 40, 3), np.uint8)

    def make(self, index: int) -> np.ndarray:
        top, left = divmod(index % 81, 9)
        image = self._pixels[index % len(self._pixels), top : top + 32, left : left + 32]
        if index % 2:
            image = image[:, ::-1]
        return image.astype(np.float32) / 255


class SlowReads(Made):
    """Waits for 2 ms with the GIL released, as for a remote store."""

    def make(self, index: int) -> np.ndarray:
        time.sleep(0.002)
        return np.full(16, index, np.float32)


def index_batches(length: int, size: int) -> list[np.ndarray]:
    """Four shuffled epochs, for the peers that have no shuffle of their own."""
    rng = np.random.default_rng(0)
    return [batch for _ in range(4) for batch in rng.permutation(length).reshape(-1, size)]


def endless_indices(length: int, size: int) -> Iterator[np.ndarray]:
    return itertools.cycle(index_batches(length, size))


def read_one_by_one(dataset: Dataset, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    return stack(dataset[index] for index in indices.tolist())


def stack(examples: Iterable[Example]) -> tuple[np.ndarray, ...]:
    """The cheapest collation, with no checks."""
    return tuple(map(np.array, zip(*examples)))
