"""How far a pool reads ahead, for pools that may ask for more as they run."""

from typing import Any

from prefetch._batch.tree import size_of
from prefetch._runtime.channel import Channel
from prefetch._runtime.meter import Meter

_MOST_BYTES = 2**29
_MOST_NODES = 1024
_MOST_IN_LIST = 32


class LookAhead:
    """Beyond the size that it began with, it grows only as far as 512 MB of inputs and results.

    Args:
        bursts: Whether to refill the channel by halves, rather than one task at a time.
    """

    def __init__(self, channel: Channel[Any], meter: Meter, bursts: bool) -> None:
        self._channel = channel
        self._meter = meter
        self._bursts = bursts
        self._least = channel.size
        self._wanted = channel.size
        self._input_bytes = 0
        self._result_bytes: int | None = None
        self._resize()

    @property
    def size(self) -> int:
        return self._channel.size

    def want(self, size: int) -> None:
        self._wanted = size
        self._resize()

    def weigh_input(self, data: object) -> None:
        self._input_bytes = max(self._input_bytes, size_of(data, _MOST_NODES, _MOST_IN_LIST))
        self._resize()

    def weigh_result(self, result: object) -> None:
        weight = size_of(result, _MOST_NODES, _MOST_IN_LIST)
        self._result_bytes = max(self._result_bytes or 1, weight)
        self._resize()

    def _resize(self) -> None:
        size = self._least
        if self._result_bytes is not None:
            most = _MOST_BYTES // (self._input_bytes + self._result_bytes)
            size = max(size, min(self._wanted, most))
        self._channel.resize(size, max(1, size // 2) if self._bursts else 1)
        self._meter.buffer = size
