"""The stage that turns `Rows` into batches."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from prefetch._datasets.dataset import can_gather
from prefetch._interop import pytorch
from prefetch._interop.set_epoch import shown_epoch, takes_epoch
from prefetch._loader.config import Config
from prefetch._loader.getitems import GetItems
from prefetch._loader.layouts import LayoutCheck
from prefetch._loader.rows import Loaded, Rows
from prefetch._loader.work import EachRecord, EarlierSkip, Gather, LoaderWork
from prefetch._runtime.meter import PARTS
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import resumable
from prefetch._stages.batching import collated
from prefetch._stages.epoch_relay import told_epoch
from prefetch._stages.skipping import ErrorBudget, keep_only_if_skipping
from prefetch._state.cursor import Cursor, Pairs, epoch_of
from prefetch._state.history import Mark, PassLog
from prefetch._types import Batch
from prefetch._workers.options import WorkerOptions
from prefetch._workers.ordered_map import ordered_map
from prefetch._workers.tasks import Failure, PassOptions

W = TypeVar("W", bound=LoaderWork)


def load(upstream: Stage[Rows], config: Config, first_worker: int = 0) -> Stage[Batch]:
    """`first_worker` is 1 if the thread that reads an iterable dataset counts as worker 0."""
    workers = config.workers
    if first_worker and not workers.is_auto:
        workers = WorkerOptions(workers.argument, workers.count - first_worker)
    kind = _fastest_work(config)
    layout_check = LayoutCheck(config.batcher.pad_last and not config.batcher.fresh)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        cursor, log = scope.log(cursor)
        keep_only_if_skipping(log, config.max_errors)
        work = make_work(scope, config, kind)
        work.first_worker = first_worker
        if config.hosts.count > 1:
            log.kept = False  # A skip only masks a row, and is one host's own.
        if config.hosts.count > 1 and config.batcher.collate_fn is not list:
            layout_check.x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
            work.layout_check = layout_check
        tasks = _tasks(scope.open(cursor), log)
        options = pass_options(scope, config, cursor)
        return deliver(scope, ordered_map(scope, workers, work, tasks, options), log)

    def deliver(scope: Scope, outcomes: Pairs[Loaded | Failure], log: PassLog) -> Pairs[Batch]:
        budget = ErrorBudget(scope, log, config.max_errors)
        first = log.first
        for outcome, after in outcomes:
            if isinstance(outcome, Failure):
                raise outcome.error
            for batch in settled(scope, budget, outcome, first):
                yield batch, after
            if log.kept:
                mark: Mark = after[-1]
                first = mark.steps

    return load_stage(upstream, config, workers, run)


def _fastest_work(config: Config) -> type[EachRecord]:
    given = config.given
    if given.batch_size is None or not config.is_indexed:
        return EachRecord
    is_plain = not config.is_sampled and given.collate_fn is None and given.transform is None
    if is_plain and can_gather(config.dataset):
        return Gather
    return GetItems if pytorch.has_getitems(config.dataset) else EachRecord


def make_work(scope: Scope, config: Config, kind: type[W]) -> W:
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
        seed=scope.run.seed(config.seed),
        branch=(scope.place.branch, scope.place.nesting),
        is_stable=config.is_data,
        is_held=scope.place.held,
        writes_rows=given.collate_fn is None and given.batch_size is not None,
    )


def pass_options(scope: Scope, config: Config, cursor: Cursor) -> PassOptions:
    def dataset_epoch() -> int | None:
        dataset = config.dataset
        if config.given.relay_epoch is False or config.is_read_once or not takes_epoch(dataset):
            return None
        shown = shown_epoch(dataset)
        return told_epoch(dataset) if shown is None else shown

    # An iterable dataset that only draws at random must not give every host the same records.
    host = jax.process_index() if jax.distributed.is_initialized() else 0
    seed = scope.run.seed(config.seed)
    key = (seed, epoch_of(cursor), scope.place.branch, scope.place.nesting, host)
    return PassOptions(key, config.max_errors, single_items=False, dataset_epoch=dataset_epoch)


def load_stage(
    upstream: Stage[Any],
    config: Config,
    workers: WorkerOptions,
    run: Callable[[Scope, Cursor], Pairs[Batch]],
) -> Stage[Batch]:
    skips = config.max_errors > 0 and not config.batcher.pad_last  # Then a whole batch may go.
    order = resumable(
        config.seed.describe, seed=config.seed, items_left=upstream.items_left, skips=skips
    )
    output = collated(upstream.output, config.batcher)
    output = output._replace(
        length=upstream.output.length,
        indexed=upstream.output.indexed,
        fresh=output.fresh or workers.processes,
    )
    # Threads that size themselves ask for more as they need it. The last buffer holds one batch.
    ahead = config.prefetch_factor * (2 if workers.sizes_itself else workers.count) - 1
    execution = workers.execution(max(1, ahead) if workers.count else 0)
    name = f"load({name_of(config.dataset)})"
    return upstream.then(name, run, order=order, execution=execution, output=output)


def settled(scope: Scope, budget: ErrorBudget, outcome: Loaded, first: int) -> list[Batch]:
    """The batches, once their errors are spent. `first` is the step of their first record."""
    for row, error in outcome.errors:
        budget.spend(error, first + row)
    for part, seconds in zip(PARTS, outcome.seconds):
        scope.meter.parts[part] += seconds
    if outcome.disagreement and not scope.place.mapped:  # A later map may mend it.
        raise ValueError(outcome.disagreement)
    return outcome.batches


def _tasks(batches: Pairs[Rows], log: PassLog) -> Pairs[Rows]:
    """Each record is one step of the log."""
    first = log.first
    for rows, after in batches:
        count = len(rows.indices)
        if first < log.replay_until:
            skipped = [row for row in range(count) if first + row in log.recalled]
            rows = rows._replace(failed={row: EarlierSkip() for row in skipped} or None)
        first += count
        yield rows, log.marked(after, first)
