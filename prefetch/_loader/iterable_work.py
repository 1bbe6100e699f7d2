"""Reads an iterable dataset: past its errors, and as a worker process's own copy."""

import itertools
import types
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from prefetch._batch.copies import copy_arrays
from prefetch._errors import add_note
from prefetch._loader.assembling import Loaded
from prefetch._loader.rows import Rows
from prefetch._loader.work import LoaderWork
from prefetch._memory.memory import Memory
from prefetch._state.fingerprint import fingerprint
from prefetch._workers.tasks import Failure, Seeder

_RECORDS_COMPARED = 8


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
        first_records: For a worker's first turn, a fingerprint of its records.
        cut_short: Whether the copy has ended straight after an error.
        drawn_from: The global generators that it used, of those that `worker_init_fn` has set.
    """

    turn: Turn
    loaded: Loaded | None
    first_records: int | None = None
    cut_short: bool = False
    drawn_from: tuple[str, ...] = ()


class IterableWork(LoaderWork):
    """A task's data is a `Turn`.

    Records are not seeded one by one, since the iterator's draws run on from each to the next.
    """

    replaceable = False
    _records: Iterator[Any] | None = None
    _position = 0
    _has_just_failed = False

    def use_seeder(self, seeder: Seeder) -> None:
        self._generators = seeder

    def start(self, worker: int) -> None:
        """`worker_init_fn` may give the copies one seed to split by, which has to last."""
        if self.on_start is not None:
            self._generators.spare_those_changed_by(partial(self.on_start, worker))

    def run(self, data: Turn, part: int) -> object:
        self._states_before = self._generators.spared_states()
        if self._records is None:
            self._records = self._open()
        records = []
        for record in itertools.islice(self._records, data.size):
            self._has_just_failed = type(record) is Failure
            records.append(record if self._has_just_failed else copy_arrays(record))
        return records

    def join(self, data: Turn, results: list[Any], memory: Memory) -> TurnResult:
        (records,) = results
        if isinstance(records, Failure):
            raise records.error
        count = len(records)
        if not count or (data.drop_last and count < data.size):
            return TurnResult(data, None, cut_short=self._has_just_failed)
        first_records = _beginning(records) if self._position == 0 else None
        positions = range(self._position, self._position + count)
        self._position += count
        rows = Rows(data.epoch, positions, count, data.size, records, [data.worker] * count)
        loaded = self.assembler.assemble(rows, self.fetcher.read_all(rows), memory)
        if data.repeated:
            loaded = Loaded([], [])
        return TurnResult(data, loaded, first_records, drawn_from=self._drawn_from())

    def describe(self, data: Turn, part: int | None) -> str:
        return "a record of its copy of the iterable dataset, which no other worker can go on with"

    def end(self) -> None:
        self._records = None
        self._position = 0
        self._has_just_failed = False

    def _drawn_from(self) -> tuple[str, ...]:
        states = self._generators.spared_states()
        return tuple(name for name in states if states[name] != self._states_before[name])

    def _open(self) -> Iterator[Any]:
        """A generator, since an iterator that has ended may start again if it is asked."""
        if self.max_errors:
            yield from with_failures(iter(self.dataset))
        else:
            yield from self.dataset


def _beginning(records: list[Any]) -> int | None:
    """None for records that cannot be looked into."""
    checksum = 0
    for record in records[:_RECORDS_COMPARED]:
        checksum = fingerprint(record, checksum)
    return checksum or None


def with_failures(records: Iterator[Any]) -> Iterator[Any]:
    """`records`, with a `Failure` for each error that they can go on after."""
    while True:
        try:
            record = next(records)
        except StopIteration:
            break
        except Exception as error:
            if isinstance(records, types.GeneratorType):
                add_note(
                    error,
                    "max_errors cannot skip this: a generator ends when it raises, so the rest of "
                    "the data would be lost. Catch the error inside it, or do the work that can "
                    "fail in `transform`.",
                )
                raise
            record = Failure(error)
        yield record
