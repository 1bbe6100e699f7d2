"""How far a pool reads ahead, for pools that may ask for more as they run."""

import contextlib
import itertools
import sys
from typing import Any

from prefetch._runtime.channel import Channel
from prefetch._runtime.meter import Meter

_MOST_BYTES = 2**29
_MOST_NODES = 256
_MOST_CHILDREN = 16


class LookAhead:
    """Beyond the size that it began with, it grows only as far as 512 MB of results.

    Args:
        bursts: Whether to refill the channel by halves, rather than one task at a time.
    """

    def __init__(self, channel: Channel[Any], meter: Meter, bursts: bool) -> None:
        self._channel = channel
        self._meter = meter
        self._bursts = bursts
        self._least = channel.size
        self._wanted = channel.size
        self._most = channel.size
        self._heaviest = 1
        self._resize()

    @property
    def size(self) -> int:
        return self._channel.size

    def want(self, size: int) -> None:
        self._wanted = size
        self._resize()

    def weigh(self, result: object) -> None:
        self._heaviest = max(self._heaviest, _weight(result))
        self._most = _MOST_BYTES // self._heaviest
        self._resize()

    def _resize(self) -> None:
        size = max(self._least, min(self._wanted, self._most))
        self._channel.resize(size, max(1, size // 2) if self._bursts else 1)
        self._meter.buffer = size


def _weight(result: object) -> int:
    """Roughly its bytes, at a cost that does not grow with them."""
    total = 0.0
    nodes = [(result, 1.0)]  # Each with the number of its kind that it stands for.
    for value, count in itertools.islice(nodes, _MOST_NODES):
        with contextlib.suppress(Exception):  # It may be any object at all.
            children = _children(value)
            if children is None:
                total += count * int(getattr(value, "nbytes", sys.getsizeof(value)))
            else:
                some = list(itertools.islice(children, _MOST_CHILDREN))
                nodes += [(child, count * len(children) / len(some)) for child in some]
    return int(total)


def _children(value: object) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if hasattr(value, "nbytes") or not getattr(value, "__dict__", None):
        return None
    return vars(value).values()
