"""The work of `map` and `random_map`: one call for each task."""

import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prefetch._batch.copies import copy_arrays
from prefetch._interop import iterating
from prefetch._memory.memory import Memory
from prefetch._state import draws
from prefetch._state.generators import generator, seed_of
from prefetch._workers.tasks import Failure, Progress, Seeder, Work

Keyed = tuple[object, tuple[object, ...]]


class Call(Work):
    """A task is the item."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn = fn

    @property
    def subject(self) -> object:
        return self.fn

    @property
    def function(self) -> Callable[[Any], object]:
        """What makes the result from a task."""
        return self.fn

    def run(self, task: Any, memory: Memory, progress: Progress) -> object:
        return self.function(task)

    def describe(self, task: Any, part: int | None) -> str:
        return f"the item {reprlib.repr(task)}"


class SeededCall(Call):
    """A task is the item, and the key of its random numbers."""

    _seeder: Seeder | None = None

    @property
    def function(self) -> Callable[[Any], object]:
        return self._call

    def use_seeder(self, seeder: Seeder) -> None:
        self._seeder = seeder

    def run(self, task: Keyed, memory: Memory, progress: Progress) -> object:
        if self._seeder is not None:
            self._seeder(draws.make_key("globals", *task[1]))
        return self._call(task)

    def describe(self, task: Keyed, part: int | None) -> str:
        return super().describe(task[0], part)

    def _call(self, task: Keyed) -> object:
        return self.fn(task[0])


class CallWithGenerator(SeededCall):
    """A task is the item, the key of its RNG, and its seed if that has been made."""

    def _call(self, task: Any) -> object:
        item, key, seed = task
        return self.fn(item, generator(seed_of(key) if seed is None else seed))


class Listed:
    """All the items of `fn(item)`, and after them a `Failure` if it raised."""

    def __init__(self, source: str, items: list[object], are_keys: bool = False) -> None:
        self.are_keys = are_keys
        self._source = source
        self._items = items

    def __iter__(self) -> Iterator[object]:
        for item in self._items:
            if type(item) is Failure:
                raise item.error
            yield item

    def __repr__(self) -> str:
        """Errors name an input by this."""
        return self._source


class Listing(SeededCall):
    """The first half of a `flat_map` on a pool."""

    def _call(self, task: Keyed) -> Listed:
        items: list[object] = []
        try:
            iterable = self._open(task[0])
            _read_into(items, iterable)
        except Exception as error:
            # Not appended: the error keeps the frames that hold `items`, which would be a cycle.
            return Listed(reprlib.repr(task[0]), [*items, Failure(error)])
        return Listed(reprlib.repr(task[0]), items, are_keys=isinstance(iterable, Mapping))

    def _open(self, item: object) -> Any:
        iterable = self.fn(item)
        if isinstance(iterable, getattr(sys.modules.get("prefetch._runtime.epochs"), "Chain", ())):
            raise TypeError(
                'With processes=True or workers="auto", flat_map cannot read a Pipeline, which '
                "would not know the epoch. Return a plain iterable, or use a number of threads."
            )
        return iterable


def _read_into(items: list[object], iterable: object) -> None:
    iterator = None
    try:
        iterator = iterating.iterate(iterable)
        may_refill_an_array = type(iterable) not in iterating.IN_MEMORY
        items.extend(map(copy_arrays, iterator) if may_refill_an_array else iterator)
    finally:
        iterating.close(iterable, iterator)
