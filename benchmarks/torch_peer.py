"""torch's loader, apart from the other peers so that a process can import it alone."""

import warnings

import torch

from benchmarks.harness import put

warnings.filterwarnings("ignore", message=r".*(fork\(\)|worker processes in total)")


def loader(dataset, size, workers, **options):
    loader = torch.utils.data.DataLoader(dataset, size, True, num_workers=workers, **options)
    return lambda: (put(tuple(tensor.numpy() for tensor in batch)) for batch in loader)
