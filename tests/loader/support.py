"""Helpers that several test files share."""

import threading

import pytest

from tests.support import Boom, read

workers = pytest.mark.parametrize("workers", [0, 3])


class Records:
    """Record `i` is `{"i": i}`. It cannot be pickled."""

    def __init__(self, n, bad=(), error=Boom):
        self.n, self.bad, self.error = n, bad, error
        self.reads, self.threads, self.lock = [], set(), threading.Lock()

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        assert type(i) is int
        self.reads.append(i)
        self.threads.add(threading.current_thread())
        if i in self.bad:
            raise self.error("bad record")
        return {"i": i}


class Bulk(Records):
    bulk_reads = 0

    def __getitems__(self, indices):
        self.bulk_reads += 1
        return [self[i] for i in indices]


kinds = pytest.mark.parametrize("kind", [Records, Bulk])


def ids(batches):
    return [batch["i"].tolist() for batch in batches]


def joined(streams):
    """The global batches. Fails if the hosts differ in steps."""
    return [
        {key: [row for batch in step for row in batch[key]] for key in step[0]}
        for step in zip(*map(read, streams), strict=True)
    ]
