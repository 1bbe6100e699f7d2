"""What four worker processes add to the memory of a job with a large dataset in an array."""

import functools
from collections.abc import Iterator

import numpy as np

from benchmarks import data, harness, loaders, peers, remote
from benchmarks.harness import OURS, Column, Figures, Settings, Workload

_MORE = Column("With 4 workers, MB more", more_is_better=False)
_WITHOUT = Column("With no workers, MB", more_is_better=False, compared=False)
_SIZE = 64
_SAMPLES = 4


def workloads(settings: Settings) -> Iterator[Workload]:
    yield Workload(
        "Memory, with a 1 GB dataset",
        [_MORE, _WITHOUT],
        ours={OURS: OURS},
        peers={name: name for name in peers.installed(settings, loaders.PEERS)},
        references={},
        measure=functools.partial(remote.call_once, _memory, settings),
        digest=lambda name: None,
        rounds=1,
        with_baseline=(),
    )


def _memory(settings: Settings, name: str) -> Figures:
    batches = settings.size(416, _SAMPLES)
    labels = np.arange(batches * _SIZE, dtype=np.int32)
    images = np.empty((len(labels), 112, 112, 3), np.uint8)
    images[:] = labels[:, None, None, None]
    dataset = data.Arrays(images, labels)

    def peak(workers: int) -> float:
        """Over a whole epoch, so that the workers have touched all of the data."""
        sizes = []
        with harness.opened(loaders.named(name)(dataset, _SIZE, workers).for_ever) as stream:
            for _ in range(_SAMPLES):
                for _ in range(batches // _SAMPLES):
                    batch = next(stream)
                loaders.check(batch, dataset, _SIZE)
                sizes.append(loaders.proportional_megabytes())
        return max(sizes)

    without = peak(0)
    return {_MORE.name: peak(settings.fixed(4, 1)) - without, _WITHOUT.name: without}
