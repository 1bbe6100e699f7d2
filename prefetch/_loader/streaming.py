"""The stages of an iterable dataset, which torch reads as a copy in each worker process."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from prefetch._interop import datapipes, iterating
from prefetch._loader.iterable_work import IterableWork, Turn, TurnResult, with_failures
from prefetch._loader.loading import Loading, settled
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, Output, resumable
from prefetch._stages.batching import group_count
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._stages.skipping import ErrorBudget, keep_only_if_skipping
from prefetch._stages.sources import SourceOpener
from prefetch._state import draws
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, pop
from prefetch._state.history import Mark, PassLog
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
        count = SourceOpener(dataset).length()
        return None if count is None else group_count(count, size, drop_last)

    def items_left(cursor: Cursor) -> float:
        """Too few once a worker has run out before the others, since its turns still count."""
        return max(0, (length() or 0) - items_from_source(cursor))

    description = f"turns(num_workers={workers}, batch_size={size}, drop_last={drop_last})"
    order = resumable(description, items_left=items_left)
    return Stage("turns", run, (), order, Execution(), Output(length))


def load_copies(upstream: Stage[Turn], loading: Loading, execution: Execution) -> Stage[Batch]:
    pool = loading.worker_options.pool
    starts_once = pool is not None and pool.persistent and loading.on_start is not None

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        cursor, log = scope.log(cursor)
        if not starts_once:  # Or else the log must tell when a later stage reads this one again.
            keep_only_if_skipping(log, loading.max_errors)
        work = loading.work(scope, IterableWork)
        reading = set(range(execution.workers))
        unfinished = itertools.takewhile(lambda _: reading, scope.open(cursor))
        tasks = (
            (Task(turn, worker=turn.worker), after)
            for turn, after in unfinished
            if turn.worker in reading
        )
        outcomes = run_on_workers(
            scope, loading.worker_options, work, tasks, loading.pass_options(scope, cursor)
        )
        if starts_once:
            outcomes = _watch_resume(scope, outcomes, log)
        return _deliver(scope, outcomes, reading, log, loading.max_errors)

    return loading.stage(upstream, run, execution)


def _watch_resume(
    scope: Scope, outcomes: Pairs[TurnResult | Failure], log: PassLog
) -> Pairs[TurnResult | Failure]:
    """Warns if turns that are played again depend on draws that ran on from earlier passes."""
    for result, after in outcomes:
        if isinstance(result, TurnResult) and result.drawn_from:
            turn = result.turn
            if turn.repeated or turn.number * turn.size < log.replay_until:
                warn_of_inexact_resume(scope, result.drawn_from)
        yield result, after


def _deliver(
    scope: Scope,
    outcomes: Pairs[TurnResult | Failure],
    reading: set[int],
    log: PassLog,
    max_errors: int,
) -> Pairs[Batch]:
    """Takes each worker out of `reading` as it runs out."""
    budget = ErrorBudget(scope, log, max_errors)
    beginnings = []
    for result, after in outcomes:
        if isinstance(result, Failure):
            raise result.error
        turn = result.turn
        if result.cut_short:
            warn_of_lost_records(scope)
        if result.loaded is None:
            reading.discard(turn.worker)
            continue
        if result.first_records is not None:
            beginnings.append(result.first_records)
            if len(beginnings) == scope.meter.workers > 1 and len(set(beginnings)) == 1:
                warn_of_duplicates(scope)
        first = turn.number * turn.size
        new_errors = [each for each in result.loaded.errors if first + each[0] not in log.recalled]
        for batch in settled(scope, budget, result.loaded._replace(errors=new_errors), first):
            yield batch, log.marked(after, first + turn.size)


def open_here(
    relay: EpochRelay, datapipe_seed: int | None, scope: Scope, cursor: Cursor, dataset: Any
) -> tuple[Cursor, tuple[Mark, ...]]:
    """Readies a dataset for a pass that reads it once, in this process."""
    if datapipe_seed is not None:
        place = (scope.place.branch, scope.place.nesting)
        datapipes.seed(dataset, draws.make_key("datapipe", datapipe_seed, epoch_of(cursor), place))
    return relay.tell(scope, cursor, dataset)


def tolerant(scope: Scope, dataset: Any) -> Iterator[Any]:
    has_just_failed = False
    for record in with_failures(iterating.iterate(dataset)):
        has_just_failed = type(record) is Failure
        yield record
    if has_just_failed:
        warn_of_lost_records(scope)


def warn_of_lost_records(scope: Scope) -> None:
    scope.run.warn_once(
        "cut short",
        f"{scope.meter.name} ended straight after an error. Unless that was its last record, "
        "the rest of the data is lost. Do the work that can fail in `transform`.",
    )


def warn_of_one_reader() -> None:
    warnings.warn(
        "This iterable dataset is read once, not by every worker. If worker_init_fn gives each "
        "worker a part of it, only one part is read. Then make it a torch IterableDataset and "
        "pass processes=True, or pass num_workers=1.",
        RuntimeWarning,
        stacklevel=4,
    )


def warn_of_duplicates(scope: Scope) -> None:
    scope.run.warn_once(
        "duplicates",
        f"All {scope.meter.workers} workers of {scope.meter.name} begin with the same items. Each "
        "reads its own copy of an iterable dataset, as in torch, so every item may come that many "
        "times. Split the data in __iter__ by torch's get_worker_info(), or use threads.",
    )


def warn_of_inexact_resume(scope: Scope, generators: tuple[str, ...]) -> None:
    scope.run.warn_once(
        "inexact resume",
        f"Resuming {scope.meter.name} may lose and repeat items in this epoch. It draws from "
        f"{' and '.join(generators)}, which worker_init_fn has set, so in persistent workers the "
        "draws run on from earlier epochs. Pass persistent_workers=False, or leave the seeding to "
        "the loader.",
    )
