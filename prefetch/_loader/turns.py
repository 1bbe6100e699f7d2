"""The stages that read a torch iterable dataset as torch does: a copy in each worker process."""

import itertools
from typing import Any

from prefetch._loader import streaming
from prefetch._loader.iterable_work import OwnCopy, Played, Turn
from prefetch._loader.loading import Loading, settled
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, Output, resumable
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._stages.grouping import group_count
from prefetch._stages.origin import Origin
from prefetch._stages.skipping import Allowance, keep_only_if_skipping
from prefetch._state.cursor import Cursor, Pairs, epoch_of, pop
from prefetch._state.history import PassLog
from prefetch._types import Batch
from prefetch._workers.feeding import run_on_workers
from prefetch._workers.tasks import Failure, Task


def turns(dataset: Any, workers: int, size: int, drop_last: bool, relay: EpochRelay) -> Stage[Turn]:
    """They never end, and on resume they start from the first, since the copies must."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Turn]:
        cursor, marks = relay.tell(scope, cursor, dataset)
        _, done = pop(cursor, 0)
        epoch = epoch_of(cursor)
        for number in itertools.count():
            turn = Turn(epoch, number, number % workers, size, drop_last, number < done)
            yield turn, (epoch, number + 1, *marks)

    def length() -> float | None:
        """As in torch, this leaves out that each worker may end on a short batch."""
        count = Origin(dataset).length()
        return None if count is None else group_count(count, size, drop_last)

    order = resumable(f"turns(num_workers={workers}, batch_size={size}, drop_last={drop_last})")
    return Stage("turns", run, (), order, Execution(), Output(length))


def load_copies(upstream: Stage[Turn], loading: Loading, execution: Execution) -> Stage[Batch]:
    pool = loading.staff.pool
    starts_once = pool is not None and pool.persistent and loading.on_start is not None

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        cursor, log = scope.log(cursor)
        if not starts_once:  # Or else the log must tell when a later stage reads this one again.
            keep_only_if_skipping(log, loading.max_errors)
        work = loading.work(scope, OwnCopy)
        reading = set(range(execution.workers))
        unfinished = itertools.takewhile(lambda _: reading, scope.open(cursor))
        tasks = (
            (Task(turn, worker=turn.worker), after)
            for turn, after in unfinished
            if turn.worker in reading
        )
        outcomes = run_on_workers(scope, loading.staff, work, tasks, loading.terms(scope, cursor))
        if starts_once:
            outcomes = _watch_resume(scope, outcomes, log)
        return _deliver(scope, outcomes, reading, log, loading.max_errors)

    return loading.stage(upstream, run, execution)


def _watch_resume(
    scope: Scope, outcomes: Pairs[Played | Failure], log: PassLog
) -> Pairs[Played | Failure]:
    """Warns if turns that are played again depend on draws that ran on from earlier passes."""
    for played, after in outcomes:
        if isinstance(played, Played) and played.drawn_from:
            turn = played.turn
            if turn.repeated or turn.number * turn.size < log.replay_until:
                streaming.warn_of_inexact_resume(scope, played.drawn_from)
        yield played, after


def _deliver(
    scope: Scope,
    outcomes: Pairs[Played | Failure],
    reading: set[int],
    log: PassLog,
    max_errors: int,
) -> Pairs[Batch]:
    """Takes each worker out of `reading` as it runs out."""
    allowance = Allowance(scope, log, max_errors)
    beginnings = []
    for played, after in outcomes:
        if isinstance(played, Failure):
            raise played.error
        turn = played.turn
        if played.cut_short:
            streaming.warn_of_lost_records(scope)
        if played.loaded is None:
            reading.discard(turn.worker)
            continue
        if played.first_records is not None:
            beginnings.append(played.first_records)
            if len(beginnings) == scope.meter.workers > 1 and len(set(beginnings)) == 1:
                streaming.warn_of_duplicates(scope)
        first = turn.number * turn.size
        new_errors = [each for each in played.loaded.errors if first + each[0] not in log.recalled]
        for batch in settled(scope, allowance, played.loaded._replace(errors=new_errors), first):
            yield batch, log.marked(after, first + turn.size)
