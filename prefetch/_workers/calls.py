"""The work of `map` and `random_map`: one call for each task."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prefetch._batch.ownership import IMMUTABLE, snapshot, snapshots
from prefetch._errors import add_note, short_repr
from prefetch._interop import iterating
from prefetch._memory.memory import Memory
from prefetch._state import randomness
from prefetch._state.default_seeds import FunctionCall
from prefetch._workers.tasks import Failure, Progress, Seeder, Work

# An item in a box, the key of its random numbers, and their seed if that has been made. On threads
# the box is the item's own pair, so that one reference shows that nothing else holds the item.
ItemTask = tuple[Sequence[Any], tuple[object, ...], Any]


class Call(Work):
    """Calls the user's function on the item of an `ItemTask`.

    Attributes:
        stage: What errors call the stage.
        takes_snapshots: Whether a result may be held while the function runs again.
    """

    _seeder: Seeder | None = None

    def __init__(self, fn: Callable[..., object], stage: str, takes_snapshots: bool) -> None:
        self.fn = fn
        self.stage = stage
        self.takes_snapshots = takes_snapshots

    @property
    def subject(self) -> object:
        return self.fn

    def use_seeder(self, seeder: Seeder) -> None:
        self._seeder = seeder

    def run(self, task: ItemTask, memory: Memory, progress: Progress) -> object:
        if self._seeder is not None:
            self._seeder(randomness.make_key("globals", *task[1]))
        try:
            result = [self._call(task)]
        except Exception as error:
            self.blame(error, task[0][0])
            raise
        if self.takes_snapshots and type(result[0]) not in IMMUTABLE:
            return snapshot_of_result(result, task[0], memory)
        return result.pop()  # An error within it keeps this frame.

    def blame(self, error: Exception, item: object) -> None:
        add_note(error, f"Raised in {self.stage}, by the item {short_repr(item)}.")

    def describe(self, task: ItemTask, part: int | None) -> str:
        return f"the item {short_repr(task[0][0])}"

    def _call(self, task: ItemTask) -> object:
        return self.fn(task[0][0])


class CallWithGenerator(Call):
    def _call(self, task: ItemTask) -> object:
        box, key, seed = task
        rng = randomness.generator(randomness.seed_of(key) if seed is None else seed)
        return self.fn(box[0], rng)


def snapshot_of_result(result: list[Any], given: Sequence[Any], memory: Memory) -> Any:
    """Empties `result`, the box of what a function has made of the item in `given`."""
    if result[0] is given[0]:
        result.clear()
        return snapshot(given, memory)
    result[0] = snapshot(result, memory, given)
    return result.pop()


class Listed:
    """All the items of `fn(item)`, and after them a `Failure` if it raised."""

    def __init__(self, source: str, items: list[object]) -> None:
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


class Listing(Call):
    """The first half of a `flat_map` on a pool."""

    rules: int

    def _call(self, task: ItemTask) -> Listed:
        item = task[0][0]
        items: list[object] = []
        try:
            with FunctionCall(self.rules):
                box = [self._open(item)]
                _read_into(items, box)
        except Exception as error:
            # Not appended: the error keeps the frames that hold `items`, which would be a cycle.
            return Listed(short_repr(item), [*items, Failure(error)])
        return Listed(short_repr(item), items)

    def _open(self, item: object) -> Any:
        iterable = self.fn(item)
        epochs = sys.modules.get("prefetch._runtime.epochs")  # A worker must not import it.
        if isinstance(iterable, getattr(epochs, "BasePipeline", ())):
            raise TypeError(
                'With processes=True or workers="auto", flat_map cannot read a Pipeline, which '
                "would not know the epoch. Return a plain iterable, or use a number of threads."
            )
        return iterable


def _read_into(items: list[object], box: list[Any]) -> None:
    if type(box[0]) in iterating.IN_MEMORY:
        items.extend(snapshot(box))
        return
    iterator = None
    try:
        iterator = iterating.iterate(box[0])
        items.extend(snapshots(iterator))
    finally:
        iterating.close(box[0], iterator)
