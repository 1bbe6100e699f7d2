"""Reads an iterable dataset: past its errors, and as a worker process's own copy."""

import itertools
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from prefetch._batch.ownership import snapshots
from prefetch._errors import add_note
from prefetch._loader.rows import Loaded, Rows
from prefetch._loader.work import LoaderWork
from prefetch._memory.memory import Memory
from prefetch._state.fingerprint import fingerprint
from prefetch._workers.tasks import Failure, Progress, Seeder, attempt

RECORDS_COMPARED = 8

_END: Any = object()


class Turn(NamedTuple):
    """One worker's next batch. Workers take turns, and one that has run out passes.

    Attributes:
        number: Its place among all the workers' turns.
        repeated: Whether it was delivered before the state was saved.
    """

    epoch: int
    number: int
    worker: int
    size: int
    drop_last: bool
    repeated: bool


class TurnResult(NamedTuple):
    """What came of a turn.

    Attributes:
        loaded: None if the worker has run out.
        fingerprints: Of those records that are among the worker's first `RECORDS_COMPARED`.
    """

    turn: Turn
    loaded: Loaded | None
    fingerprints: list[int]


class IterableWork(LoaderWork):
    """A task is a `Turn`.

    Records are not seeded one by one, since the iterator's RNGs run on from each to the next.
    """

    replaceable = False
    may_end_on_error = False
    _records: Iterator[Any] | None = None
    _position = 0

    def use_seeder(self, seeder: Seeder) -> None:
        self._seeder = seeder
        self.is_held = False

    def start(self, worker: int) -> None:
        """`worker_init_fn` may give the copies one seed to split by, which has to last."""
        if self.worker_init.worker_init_fn is not None:
            self._seeder.spare_those_changed_by(partial(self.worker_init, worker))

    def run(self, task: Turn, memory: Memory, progress: Progress) -> TurnResult:
        self._records = self._records or snapshots(self._open())
        records = [record for _, record in zip(progress(task.size), self._records)]
        positions = range(self._position, self._position + len(records))
        self._position = positions.stop
        first = records[: max(0, RECORDS_COMPARED - positions.start)]
        fingerprints = [fingerprint(record) for record in first if type(record) is not Failure]
        count = len(records)
        if not count or (task.drop_last and count < task.size):
            return TurnResult(task, None, fingerprints)
        rows = Rows(task.epoch, positions, count, task.size, records, [task.worker] * count)
        loaded = self.load(rows, memory, progress)
        return TurnResult(task, Loaded([], []) if task.repeated else loaded, fingerprints)

    def turn_of(self, task: Turn, number: int) -> int:
        return task.worker

    def describe(self, task: Turn, part: int | None) -> str:
        return "a record of its copy of the iterable dataset, which no other worker can go on with"

    def end(self) -> None:
        self._records = None
        self._position = 0

    def _open(self) -> Iterator[Any]:
        """A generator, since an iterator that has ended may start again if it is asked."""
        if self.max_errors:
            yield from with_failures(iter(self.dataset), lambda _: self.may_end_on_error)
        else:
            yield from self.dataset


def with_failures(records: Iterator[Any], may_end: Callable[[int], bool]) -> Iterator[Any]:
    """`records`, with a `Failure` for each error that they go on after.

    Args:
        may_end: Whether an error can be the last record, given how many that would make.
    """
    error = None
    for count in itertools.count():
        box = [attempt(next, records, _END)]
        if box[0] is _END:
            if error is None or may_end(count):
                return
            break
        error = box[0].error if type(box[0]) is Failure else None
        if error is not None and isinstance(records, types.GeneratorType):
            break
        yield box.pop()
    assert error is not None
    add_note(
        error,
        "max_errors cannot skip this: the dataset's iterator has ended with it, as a generator "
        "does, so the rest of the data may be lost. Catch the error inside the iterator, or do the "
        "work that can fail in `transform`.",
    )
    raise error
