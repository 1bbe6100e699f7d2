"""Lets hosts find out whether `for_host` splits the same sequence on all of them."""

import collections
import os
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from prefetch._state.fingerprint import fingerprint

# How many items of a pass are compared. Those beyond are only counted.
_MOST_NAMES = 100_000
_MOST_OTHERS = 256

_MOST_WAITING = 256
_END = -1


class Checkpoint(NamedTuple):
    """The checksum of a pass's first `items` items, as the stage with that `label` saw them."""

    label: str
    epoch: int
    items: int
    checksum: int


def new_queue() -> collections.deque[Checkpoint]:
    return collections.deque(maxlen=_MOST_WAITING)


class SequenceLog:
    """Queues a checkpoint of one pass after 1, 2, 4 and so on items, and at its end."""

    def __init__(self, queue: collections.deque[Checkpoint], label: str, epoch: int) -> None:
        self._queue = queue
        self._label = label
        self._epoch = epoch
        self._count = 0
        self._checksum = 0
        self._are_names = True

    def add(self, item: object) -> None:
        if self._take_in(item) and self._count.bit_count() == 1:
            self._note(self._count)

    def add_all(self, items: Iterable[object]) -> None:
        for item in items:
            if not self._take_in(item):
                break

    def end(self, count: int | None = None) -> None:
        self._checksum = fingerprint(self._count if count is None else count, self._checksum)
        self._note(_END)

    def _take_in(self, item: object) -> bool:
        self._count += 1
        if self._count > (_MOST_NAMES if self._are_names else _MOST_OTHERS):
            return False
        if isinstance(item, str | os.PathLike):  # Each host may keep its files in its own folder.
            self._checksum = zlib.crc32(os.fsencode(os.path.basename(item)), self._checksum)
        else:
            self._are_names = self._are_names and isinstance(item, int | np.integer)
            self._checksum = fingerprint(item, self._checksum)
        return True

    def _note(self, items: int) -> None:
        self._queue.append(Checkpoint(self._label, self._epoch, items, self._checksum))
