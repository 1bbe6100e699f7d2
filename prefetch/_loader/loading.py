"""The stage that turns `Rows` into batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from prefetch._batch.batcher import Batcher
from prefetch._interop.iterating import shown_epoch, takes_epoch
from prefetch._loader.assembling import Loaded
from prefetch._loader.fetching import EarlierSkip, Fetcher, Transform
from prefetch._loader.layouts import LayoutCheck, Reference
from prefetch._loader.rows import Rows
from prefetch._loader.work import EachRecord, LoaderWork
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, resumable
from prefetch._stages.batching import collated
from prefetch._stages.epoch_relay import told_epoch
from prefetch._stages.skipping import ErrorBudget, keep_only_if_skipping
from prefetch._state.cursor import Cursor, Pairs, epoch_of
from prefetch._state.default_seeds import Seed
from prefetch._state.history import Mark, PassLog
from prefetch._types import Batch
from prefetch._workers.options import WorkerOptions
from prefetch._workers.ordered_map import ordered_map
from prefetch._workers.tasks import Failure, PassOptions

W = TypeVar("W", bound=LoaderWork)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loading:
    """How a loader reads and collates.

    Attributes:
        dataset: None if the records come with the tasks, and processes need no copy.
        on_start: What each worker calls first, with its id.
        shared_layout: Set if several hosts each load their part of every batch.
    """

    name: str
    dataset: Any
    batcher: Batcher
    transform: Transform | None
    seed: Seed
    max_errors: int
    on_start: Callable[..., object] | None
    worker_recv_fn: Callable[[Any], object] | None
    shared_layout: Reference | None
    worker_options: WorkerOptions
    relays_epoch: bool
    is_stable: bool
    writes_rows: bool

    def work(self, scope: Scope, kind: type[W]) -> W:
        """For one pass."""
        decodes = bool(self.max_errors) and self.batcher.fresh
        branch = (scope.place.branch, scope.place.nesting)
        seed = scope.run.seed(self.seed)
        fetcher = Fetcher(self.dataset, self.transform, seed, self.is_stable, decodes, branch)
        fetcher.is_held = scope.place.held
        work = kind(fetcher, self.batcher, self.max_errors)
        work.writes_rows = self.writes_rows
        work.on_start = self.on_start
        work.worker_recv_fn = self.worker_recv_fn
        if self.shared_layout is not None and self.batcher.collate_fn is not list:
            x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
            work.layout_check = LayoutCheck(work.assembler, self.batcher, self.shared_layout, x64)
        return work

    def pass_options(self, scope: Scope, cursor: Cursor) -> PassOptions:
        # An iterable dataset that only draws at random must not give every host the same records.
        host = jax.process_index() if jax.distributed.is_initialized() else 0
        seed = scope.run.seed(self.seed)
        key = (seed, epoch_of(cursor), scope.place.branch, scope.place.nesting, host)
        return PassOptions(
            key, self.max_errors, single_items=False, dataset_epoch=self._dataset_epoch
        )

    def _dataset_epoch(self) -> int | None:
        if not self.relays_epoch or not takes_epoch(self.dataset):
            return None
        shown = shown_epoch(self.dataset)
        return told_epoch(self.dataset) if shown is None else shown

    def stage(
        self,
        upstream: Stage[Any],
        run: Callable[[Scope, Cursor], Pairs[Batch]],
        execution: Execution,
    ) -> Stage[Batch]:
        skips = self.max_errors > 0 and not self.batcher.pad_last  # Then a whole batch may go.
        order = resumable(
            self.seed.describe, seed=self.seed, items_left=upstream.items_left, skips=skips
        )
        output = collated(upstream.output, self.batcher)
        output = dataclasses.replace(
            output,
            length=upstream.output.length,
            indexed=upstream.output.indexed,
            fresh=output.fresh or execution.processes,  # The user's code is in another process.
        )
        name = f"load({self.name})"
        return upstream.then(name, run, order=order, execution=execution, output=output)


def load(
    upstream: Stage[Rows], loading: Loading, kind: type[EachRecord], execution: Execution
) -> Stage[Batch]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        cursor, log = scope.log(cursor)
        keep_only_if_skipping(log, loading.max_errors)
        if loading.shared_layout is not None:  # A skip only masks a row, and is one host's own.
            log.kept = False
        work = loading.work(scope, kind)
        tasks = _tasks(scope.open(cursor), log)
        pass_options = loading.pass_options(scope, cursor)
        return deliver(
            scope, ordered_map(scope, loading.worker_options, work, tasks, pass_options), log
        )

    def deliver(scope: Scope, outcomes: Pairs[Loaded | Failure], log: PassLog) -> Pairs[Batch]:
        budget = ErrorBudget(scope, log, loading.max_errors)
        first = log.first
        for outcome, after in outcomes:
            for batch in settled(scope, budget, outcome, first):
                yield batch, after
            if log.kept:
                mark: Mark = after[-1]
                first = mark.steps

    return loading.stage(upstream, run, execution)


def settled(
    scope: Scope, budget: ErrorBudget, outcome: Loaded | Failure, first: int
) -> list[Batch]:
    """The batches, once their errors are spent. `first` is the step of their first record."""
    if isinstance(outcome, Failure):
        raise outcome.error
    for row, error in outcome.errors:
        budget.spend(error, first + row)
    if outcome.collate_seconds:
        parts = scope.meter.parts
        parts["read"] += outcome.read_seconds
        parts["collate"] += outcome.collate_seconds
        if outcome.transform_seconds:
            parts["transform"] += outcome.transform_seconds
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
            rows = rows._replace(failed={row: EarlierSkip() for row in skipped})
        first += count
        yield rows, log.marked(after, first)
