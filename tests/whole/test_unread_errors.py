"""An error that was read ahead and never delivered goes with its stream, collector or not."""

import threading
import weakref

import pytest

from prefetch import DataLoader, Pipeline
from tests import support


class Payload:
    pass


class Faulty:
    """The third record raises, from a frame that holds a payload."""

    def __init__(self):
        self.raised = threading.Event()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            payload = Payload()
            self.payload = weakref.ref(payload)
            self.raised.set()
            raise ValueError("bad record")
        return index

    def one(self, index):
        return [self[index]]

    def each(self, index):
        yield self[index]


class FaultyBatches(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def numbers():
    return Pipeline(range(4))


def collating(data, **options):
    return DataLoader(range(4), 1, collate_fn=lambda rows: data[rows[0]], **options)


THREADS = {"num_workers": 2, "processes": False}
CHAINS = {
    "generator": lambda data: Pipeline(data[i] for i in range(4)).prefetch(4),
    "two buffers": lambda data: numbers().map(data.__getitem__).prefetch(4).prefetch(4),
    "map": lambda data: numbers().map(data.__getitem__, workers=2),
    "map auto": lambda data: numbers().map(data.__getitem__, workers="auto"),
    "map, prefetch": lambda data: numbers().map(data.__getitem__, workers=2).prefetch(4),
    "random_map": lambda data: numbers().random_map(lambda i, rng: data[i], workers=2),
    "flat_map": lambda data: numbers().flat_map(data.each, workers=2),
    "flat_map auto": lambda data: numbers().flat_map(data.one, workers="auto"),
    "flat_map auto, prefetch": lambda d: numbers().flat_map(d.each, workers="auto").prefetch(4),
    "interleave": lambda data: numbers().interleave(data.each, cycle=4, workers=2),
    "loader": lambda data: DataLoader(data, 1, **THREADS),
    "loader of pairs": lambda data: DataLoader(data, 2, **THREADS),
    "loader, prefetch": lambda data: DataLoader(data, 1).prefetch(4),
    "workers, prefetch": lambda data: DataLoader(data, 1, **THREADS).prefetch(4),
    "collator": lambda data: collating(data, **THREADS),
    "collator, prefetch": lambda data: collating(data).prefetch(4),
}


@pytest.mark.parametrize("kind", [Faulty, FaultyBatches])
@pytest.mark.parametrize("chain", CHAINS)
def test_its_frames_are_freed_at_close(chain, kind):
    data = kind()
    with support.no_gc():
        stream = iter(CHAINS[chain](data))
        next(stream)
        assert data.raised.wait(20)
        stream.close()
        assert data.payload() is None
