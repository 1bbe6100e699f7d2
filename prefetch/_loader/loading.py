"""The stages that load batches: of given indices, or of an iterable dataset.

An iterable dataset is read once or, as in torch, by each worker process.
"""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from functools import partial
from typing import Any, TypeVar

import jax

from prefetch._datasets.dataset import can_gather
from prefetch._interop import iterating, pytorch
from prefetch._interop.set_epoch import shown_epoch, takes_epoch
from prefetch._loader.config import Config
from prefetch._loader.getitems import GetItems
from prefetch._loader.iterable_work import (
    RECORDS_COMPARED,
    IterableWork,
    Turn,
    TurnResult,
    with_failures,
)
from prefetch._loader.layouts import LayoutCheck
from prefetch._loader.rows import Loaded, Rows
from prefetch._loader.work import EachRecord, EarlierSkip, Gather, LoaderWork
from prefetch._runtime.epochs import BasePipeline, stage_of
from prefetch._runtime.meter import PARTS
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import Execution, Output, resumable, size_setting
from prefetch._stages import sources
from prefetch._stages.batching import Group, collated, group_count, open_groups
from prefetch._stages.epoch_relay import told_epoch
from prefetch._stages.skipping import ErrorBudget
from prefetch._state import randomness
from prefetch._state.cursor import Cursor, Pairs, epoch_of, items_from_source, pop, pop_mark
from prefetch._state.history import EpochLog, Mark
from prefetch._types import Batch
from prefetch._workers.options import WorkerOptions
from prefetch._workers.ordered_map import ordered_map
from prefetch._workers.tasks import EpochOptions, Failure

W = TypeVar("W", bound=LoaderWork)
_Checked = tuple[TurnResult | Failure, Cursor, Mark]


def load(upstream: Stage[Rows], config: Config, first_worker: int = 0) -> Stage[Batch]:
    """`first_worker` is 1 if the thread that reads an iterable dataset counts as worker 0."""
    workers = config.workers
    if first_worker and not workers.is_auto:
        workers = WorkerOptions(workers.argument, workers.count - first_worker)
    kind = _fastest_work(config)
    layout_check = LayoutCheck(config.batcher.pad_last and not config.batcher.fresh)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        budget = ErrorBudget(scope, cursor, config.max_errors)
        work = _make_work(scope, config, kind)
        work.first_worker = first_worker
        if config.hosts.count > 1:
            budget.log.kept = False  # A skip only masks a row, and is one host's own.
        if config.hosts.count > 1 and config.batcher.collate_fn is not list:
            layout_check.x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
            work.layout_check = layout_check
        tasks = _tasks(scope.open(budget.cursor), budget.log)
        options = _epoch_options(scope, config, cursor)
        return deliver(scope, ordered_map(scope, workers, work, tasks, options), budget)

    def deliver(
        scope: Scope, outcomes: Pairs[Loaded | Failure], budget: ErrorBudget
    ) -> Pairs[Batch]:
        first = budget.log.first
        for outcome, after in outcomes:
            if isinstance(outcome, Failure):
                raise outcome.error
            for batch in _settled(scope, budget, outcome, first):
                yield batch, after
            if budget.log.kept:
                mark: Mark = after[-1]
                first = mark.steps

    return _load_stage(upstream, config, workers, run)


def _fastest_work(config: Config) -> type[EachRecord]:
    given = config.given
    if given.batch_size is None or not config.is_indexed:
        return EachRecord
    is_plain = not config.is_sampled and given.collate_fn is None and given.transform is None
    if is_plain and can_gather(config.dataset):
        return Gather
    return GetItems if pytorch.has_getitems(config.dataset) else EachRecord


def _make_work(scope: Scope, config: Config, kind: type[W]) -> W:
    """For one pass."""
    given = config.given
    return kind(
        # Records that come with the tasks need no copy of the dataset in each process.
        dataset=None if config.workers.processes and config.is_read_once else config.dataset,
        transform=given.transform,
        batcher=config.batcher,
        worker_init=config.worker_init,
        worker_recv_fn=given.worker_recv_fn,
        max_errors=config.max_errors,
        seed=scope.context.seed(config.seed),
        branch=(scope.place.branch, scope.place.nesting),
        is_stable=config.is_data,
        is_held=scope.place.held,
        writes_rows=given.collate_fn is None and given.batch_size is not None,
    )


def _epoch_options(scope: Scope, config: Config, cursor: Cursor) -> EpochOptions:
    def dataset_epoch() -> int | None:
        dataset = config.dataset
        if config.given.relay_epoch is False or config.is_read_once or not takes_epoch(dataset):
            return None
        shown = shown_epoch(dataset)
        return told_epoch(dataset) if shown is None else shown

    # An iterable dataset that only draws at random must not give every host the same records.
    host = jax.process_index() if jax.distributed.is_initialized() else 0
    seed = scope.context.seed(config.seed)
    key = (seed, epoch_of(cursor), scope.place.branch, scope.place.nesting, host)
    return EpochOptions(key, config.max_errors, single_items=False, dataset_epoch=dataset_epoch)


def _load_stage(
    upstream: Stage[Any],
    config: Config,
    workers: WorkerOptions,
    run: Callable[[Scope, Cursor], Pairs[Batch]],
) -> Stage[Batch]:
    skips = config.max_errors > 0 and not config.batcher.pad_last  # Then a whole batch may go.
    order = resumable(config.seed.describe, seed=config.seed, skips=skips)
    output = collated(upstream.output, config.batcher)
    output = output._replace(
        items_left=upstream.output.items_left,
        indexed=upstream.output.indexed,
        fresh=output.fresh or workers.processes,
    )
    # Threads that size themselves ask for more as they need it. The last buffer holds one batch.
    ahead = config.prefetch_factor * (2 if workers.sizes_itself else workers.count) - 1
    execution = workers.execution(max(1, ahead) if workers.count else 0)
    name = f"load({name_of(config.dataset)})"
    return upstream.then(name, run, order=order, execution=execution, output=output)


def _settled(scope: Scope, budget: ErrorBudget, outcome: Loaded, first: int) -> list[Batch]:
    """The batches, once their errors are spent. `first` is the step of their first record."""
    for row, error in outcome.errors:
        budget.spend(error, first + row)
    for part, seconds in zip(PARTS, outcome.seconds):
        scope.meter.parts[part] += seconds
    if outcome.disagreement and not scope.place.mapped:  # A later map may mend it.
        raise ValueError(outcome.disagreement)
    return outcome.batches


def _tasks(batches: Pairs[Rows], log: EpochLog) -> Pairs[Rows]:
    """Each record is one step of the log."""
    first = log.first
    for rows, after in batches:
        count = len(rows.indices)
        if first < log.replay_until:
            skipped = [row for row in range(count) if first + row in log.recalled]
            rows = rows._replace(failed={row: EarlierSkip() for row in skipped} or None)
        first += count
        yield rows, log.marked(after, first)


def streamed(config: Config) -> Stage[Batch]:
    """An iterable dataset that is read once, in this process. Its indices are its positions."""
    dataset, size, drop_last = config.dataset, config.size, config.batcher.drop_last
    if isinstance(dataset, BasePipeline):
        upstream = sources.adopted(stage_of(dataset), None, config.given.relay_epoch is not None)
    else:
        wrap = _tolerant if config.max_errors else None
        options = sources.SourceOptions(on_open=partial(_open_here, config), wrap=wrap)
        upstream = sources.source(dataset, options)
    # The thread that iterates needs a worker's state too, so it is worker 0.
    has_init = config.given.worker_init_fn is not None and config.workers.count > 0
    is_worker = has_init and not config.workers.processes
    may_split = is_worker and not isinstance(dataset, BasePipeline | Generator | Sequence)
    may_lose_parts = may_split and config.is_default and config.workers.count > 1

    def run(scope: Scope, cursor: Cursor) -> Pairs[Rows]:
        if may_lose_parts and scope.context.rules >= 3:
            raise ValueError(
                "An iterable dataset is read once, so if worker_init_fn gives each worker a part "
                "of it, the other parts would be lost. Pass processes=True for a copy of a torch "
                "IterableDataset in each worker, or processes=False if it does not split itself."
            )
        cursor, done = pop(cursor, 0)
        return rows(open_groups(scope, cursor, drop_last), done)

    def rows(lists: Pairs[Group[Any]], done: int) -> Pairs[Rows]:
        if is_worker:
            config.worker_init(0)
        for (examples, full_size), after in lists:
            indices = range(done, done + len(examples))
            done = indices.stop
            yield Rows(epoch_of(after), indices, len(examples), full_size, examples), (*after, done)

    def items_left(cursor: Cursor) -> float | None:
        return upstream.items_left(pop(cursor, 0)[0], lambda n: group_count(n, size, drop_last))

    order = resumable(f"rows(drop_last={drop_last})", setting=size_setting("its size", size))
    output = upstream.output.regrouped()._replace(items_left=items_left)
    return load(upstream.then("rows", run, order=order, output=output), config, int(is_worker))


def _turns(config: Config) -> Stage[Turn]:
    """They never end, and on resume they start from the first, since the copies must."""
    workers, size, drop_last = config.workers.count, config.size, config.batcher.drop_last

    def run(scope: Scope, cursor: Cursor) -> Pairs[Turn]:
        cursor, marks = config.relay.tell(scope, cursor, config.dataset)
        _, done = pop(cursor, 0)
        epoch = epoch_of(cursor)
        for number in itertools.count():
            turn = Turn(epoch, number, number % workers, size, drop_last, number < done)
            yield turn, (epoch, number + 1, *marks)

    def items_left(cursor: Cursor) -> float | None:
        """Too few if workers end on short batches, as in torch, or at different turns."""
        count = sources.SourceOpener(config.dataset).length()
        if count is None:
            return None
        return max(0, group_count(count, size, drop_last) - items_from_source(cursor))

    description = f"turns(num_workers={workers}, batch_size={size}, drop_last={drop_last})"
    return Stage("turns", run, (), resumable(description), Execution(), Output(items_left))


def load_copies(config: Config) -> Stage[Batch]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        history = scope.history("b")
        cursor, saved = pop_mark(cursor, history)
        budget = ErrorBudget(scope, cursor, config.max_errors)
        work = _make_work(scope, config, IterableWork)
        work.may_end_on_error = scope.context.rules < 3
        reading = set(range(config.workers.count))
        unfinished = itertools.takewhile(lambda _: reading, scope.open(budget.cursor))
        tasks = (pair for pair in unfinished if pair[0].worker in reading)
        options = _epoch_options(scope, config, cursor)
        results = ordered_map(scope, config.workers, work, tasks, options)
        start = Mark(history, epoch_of(cursor), 0)
        return deliver(scope, _checked(scope, results, start, saved), reading, budget)

    def deliver(
        scope: Scope, results: Iterator[_Checked], reading: set[int], budget: ErrorBudget
    ) -> Pairs[Batch]:
        """Takes each worker out of `reading` as it runs out."""
        log = budget.log
        for result, after, mark in results:
            if isinstance(result, Failure):
                raise result.error
            turn, loaded, _ = result
            if loaded is None:
                reading.discard(turn.worker)
                continue
            first = turn.number * turn.size
            errors = [each for each in loaded.errors if first + each[0] not in log.recalled]
            for batch in _settled(scope, budget, loaded._replace(errors=errors), first):
                yield batch, (*log.marked(after, first + turn.size), mark)

    return _load_stage(_turns(config), config, config.workers, run)


def _checked(
    scope: Scope, results: Pairs[TurnResult | Failure], start: Mark, saved: Mark | None
) -> Iterator[_Checked]:
    """Holds the first batches back until the copies are seen to differ, and to resume alike.

    Each result comes with a mark that holds a checksum of the workers' first batches.
    """
    workers = scope.meter.workers
    beginnings: list[list[int]] = [[] for _ in range(workers)]
    held: collections.deque[Any] = collections.deque()
    for result, after in results:
        held.append((result, after))
        if isinstance(result, Failure):
            break
        beginnings[result.turn.worker] += result.fingerprints
        if len(held) == workers:
            start = start._replace(check=randomness.make_key(beginnings) % 2**32)
            _check_resume(scope, start, saved or start.history.reached)
        if len(held) % workers:
            continue
        first = beginnings[0]
        are_alike = workers > 1 and 0 not in first and beginnings.count(first) == workers
        if not are_alike or scope.context.rules < 3:
            break
        if len(first) >= RECORDS_COMPARED or result.loaded is None:
            if len(first) == 1 or len(set(first)) > 1:  # Constant records prove nothing.
                raise ValueError(
                    f"All {workers} workers of {scope.meter.name} begin with the same records, so "
                    f"each would come {workers} times: every process reads its own copy of an "
                    "iterable dataset. Split the data in __iter__ by torch's get_worker_info(), or "
                    "leave processes out to read it once."
                )
            break
    while held:
        result, after = held.popleft()
        yield result, after, start
    for result, after in results:
        yield result, after, start


def _check_resume(scope: Scope, now: Mark, saved: Mark | None) -> None:
    if saved is not None and saved.epoch == now.epoch and saved.check not in (None, now.check):
        scope.context.resume_differs(
            f"{scope.meter.name} begins this epoch with other records than before. Make their "
            "order depend only on a seed and the epoch, and if worker_init_fn seeds it, pass "
            "persistent_workers=False"
        )


def _open_here(
    config: Config, scope: Scope, cursor: Cursor, dataset: Any
) -> tuple[Cursor, tuple[Mark, ...]]:
    """Readies a dataset for a pass that reads it once, in this process."""
    if config.shuffles_datapipe:
        place = (scope.place.branch, scope.place.nesting)
        seed = scope.context.seed(config.seed)
        key = randomness.make_key("datapipe", seed, epoch_of(cursor), place)
        pytorch.seed_datapipe(dataset, key)
    return config.relay.tell(scope, cursor, dataset)


def _tolerant(scope: Scope, dataset: Any) -> Iterator[Any]:
    """`dataset`'s records, with a `Failure` for each error that `max_errors` may skip."""

    def may_end(count: int) -> bool:
        return scope.context.rules < 3 or (isinstance(dataset, Sized) and len(dataset) == count)

    yield from with_failures(iterating.iterate(dataset), may_end)
