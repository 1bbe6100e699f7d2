"""Decides, from what earlier tasks have cost, how to cut work into requests."""

import collections
import math

from prefetch._processes.pickling import Extent
from prefetch._processes.protocol import Reply, RowLayout

# A request costs about a tenth of a millisecond, so cheap tasks go several to one of this length.
_REQUEST_SECONDS = 0.002
# A worker has its next request at hand, unless they take so long that it might wait behind one.
_MOST_QUEUED_SECONDS = 0.25
# What it costs to send a part's result to the worker that joins it.
_PART_SECONDS = 4e-5
_BYTE_SECONDS = 1e-9
# The caller is waiting for the first task, so sharing that need only pay. For a later one it makes
# an epoch start and end evenly, and its cost must be negligible.
_FIRST_GAIN = 1
_LATER_GAIN = 50
_LEAST_SHARE_SECONDS = 0.05
_SMOOTHING = 0.25
_SIZES_KEPT = 64
_SIZES_TO_JUDGE = 4


class Costs:
    """What is known of one recipe's tasks.

    Attributes:
        buffer_bytes: The most shared memory that a recent task has needed, but for one outlier.
        row_sizes: The sizes of the large arrays in a part's result.
    """

    def __init__(self) -> None:
        self.buffer_bytes = 0
        self.row_sizes: tuple[int, ...] = ()
        self._sizes: collections.deque[int] = collections.deque(maxlen=_SIZES_KEPT)
        self._part_seconds: float | None = None
        self._loose_bytes = 0.0  # Of a part's result, those that have no row to go to.

    def tasks_per_request(self, parts: int) -> int:
        if self._part_seconds is None:
            return 1
        return max(1, int(_REQUEST_SECONDS / (parts * self._part_seconds + 1e-9)))

    def is_brief(self, parts: int) -> bool:
        return self._part_seconds is not None and parts * self._part_seconds < _MOST_QUEUED_SECONDS

    def shares(self, parts: int, workers: int, first: bool) -> int:
        """How many workers should share a task."""
        most = min(parts, workers)
        if self._part_seconds is None:
            return most if first else 1
        overhead = _PART_SECONDS + _BYTE_SECONDS * self._loose_bytes
        if first:
            return most if self._part_seconds > _FIRST_GAIN * overhead else 1
        if self._part_seconds < _LATER_GAIN * overhead:
            return 1
        return min(most, math.ceil(parts * self._part_seconds / _LEAST_SHARE_SECONDS))

    def learn_time(self, seconds: float, parts: int) -> None:
        latest = seconds / parts
        if self._part_seconds is None or latest < self._part_seconds / 4:  # Imports are over.
            self._part_seconds = latest
        self._part_seconds += _SMOOTHING * (latest - self._part_seconds)

    def learn_size(self, needed: int, tasks: int) -> None:
        self._sizes.append(math.ceil(needed / tasks))
        sizes = sorted(self._sizes)
        has_outlier = len(sizes) >= _SIZES_TO_JUDGE and sizes[-1] > 2 * sizes[-2]
        self.buffer_bytes = sizes[-2] if has_outlier else sizes[-1]

    def learn_rows(self, reply: Reply, parts: int) -> None:
        assert reply.packets
        if not self.buffer_bytes:  # A good guess, until a task has been joined.
            self.buffer_bytes = RowLayout(reply.sizes, parts).end()
        self.row_sizes = reply.sizes
        loose = 0
        for packet in reply.packets:
            sizes = tuple(b.size if isinstance(b, Extent) else len(b) for b in packet.blobs)
            loose += len(packet.pickled) if sizes == reply.sizes else packet.size()
        self._loose_bytes = loose / len(reply.packets)
