"""Decides, from what earlier tasks have cost, how to cut work into requests."""

import collections
import math

# A request costs about a tenth of a millisecond, so cheap tasks go several to one of this length.
_REQUEST_SECONDS = 0.002
# A worker has its next request at hand, unless they take so long that it might wait behind one.
_MOST_QUEUED_SECONDS = 0.25
_SMOOTHING = 0.25
_SIZES_KEPT = 64
_SIZES_TO_JUDGE = 4


class Costs:
    """What is known of one stage's tasks.

    Attributes:
        buffer_bytes: The most shared memory that a recent task has needed, but for one outlier.
    """

    def __init__(self) -> None:
        self.buffer_bytes = 0
        self._sizes: collections.deque[int] = collections.deque(maxlen=_SIZES_KEPT)
        self._seconds: float | None = None

    def tasks_per_request(self) -> int:
        return 1 if self._seconds is None else max(1, int(_REQUEST_SECONDS / self._seconds))

    def is_brief(self, tasks: int) -> bool:
        return self._seconds is not None and tasks * self._seconds < _MOST_QUEUED_SECONDS

    def learn_time(self, seconds: float, tasks: int) -> None:
        latest = seconds / tasks + 1e-9
        if self._seconds is None or latest < self._seconds / 4:  # Imports are over.
            self._seconds = latest
        self._seconds += _SMOOTHING * (latest - self._seconds)

    def learn_size(self, needed: int, tasks: int) -> None:
        self._sizes.append(math.ceil(needed / tasks))
        sizes = sorted(self._sizes)
        has_outlier = len(sizes) >= _SIZES_TO_JUDGE and sizes[-1] > 2 * sizes[-2]
        self.buffer_bytes = sizes[-2] if has_outlier else sizes[-1]
