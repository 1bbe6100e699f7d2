"""Paths and labels, as in torchvision's `ImageFolder`, in a module that imports torch."""

import zlib

import numpy as np
import torch.utils.data

from benchmarks.data import Example

_CLASSES = 1000


class Listing(torch.utils.data.Dataset):
    """It opens no file, so that only the loader is measured. Examples are labelled by index."""

    def __init__(self, length: int) -> None:
        labels = list(range(_CLASSES))  # As there, a class's samples share one object.
        self.samples = [_sample(i, labels[i * _CLASSES // length]) for i in range(length)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        path, label = self.samples[index]
        return np.array([zlib.crc32(path.encode()) // 2, label], np.int32), np.int32(index)


def _sample(index: int, label: int) -> tuple[str, int]:
    return f"/datasets/imagenet/train/n{label:08d}/n{label:08d}_{index}.JPEG", label
