"""How far a pool reads ahead, for pools that may ask for more as they run."""

from typing import Any

from prefetch._batch.tree import size_of
from prefetch._runtime.channel import Channel
from prefetch._runtime.meter import Meter

_MOST_BYTES = 2**29
_MOST_NODES = 256
_MOST_IN_LIST = 16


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
        self._heaviest = max(self._heaviest, size_of(result, _MOST_NODES, _MOST_IN_LIST))
        self._most = _MOST_BYTES // self._heaviest
        self._resize()

    def _resize(self) -> None:
        size = max(self._least, min(self._wanted, self._most))
        self._channel.resize(size, max(1, size // 2) if self._bursts else 1)
        self._meter.buffer = size
