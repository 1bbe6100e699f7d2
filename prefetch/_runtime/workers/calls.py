"""The work of `map` and `random_map`: one call for each task."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch._batch.memory import Memory
from prefetch._core import draws


class Call:
    """A task's data is the item."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.subject = fn

    @property
    def function(self) -> Callable[[Any], object]:
        """What makes the result from a task's data."""
        return self.subject

    def start(self, worker: int) -> None:
        pass

    def run(self, data: Any, part: int) -> object:
        return self.function(data)

    def join(self, data: Any, results: list[Any], memory: Memory) -> object:
        return results[0]

    def key(self, data: Any, part: int | None) -> tuple[object, ...]:
        return ()

    def describe(self, data: Any, part: int) -> str:
        return f"the item {data!r:.60}"


class CallWithGenerator(Call):
    """A task's data is the item, and the key of its draws."""

    def __init__(self, fn: Callable[[Any, np.random.Generator], object]) -> None:
        super().__init__(fn)

    @property
    def function(self) -> Callable[[Any], object]:
        return self._call

    def key(self, data: Any, part: int | None) -> tuple[object, ...]:
        return tuple(data[1])

    def describe(self, data: Any, part: int) -> str:
        return super().describe(data[0], part)

    def _call(self, data: tuple[object, tuple[object, ...]]) -> object:
        item, key = data
        return self.subject(item, draws.generator(*key))
