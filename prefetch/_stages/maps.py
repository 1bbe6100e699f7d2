"""Stages that work on one item at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from prefetch._errors import note_stage
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import PASSES_CURSORS_ON, Execution, Output, resumable, unknown_length
from prefetch._stages.holding import watched
from prefetch._stages.inputs import warn_of_keys
from prefetch._stages.skipping import ErrorBudget, keep_only_if_skipping
from prefetch._state.cursor import Cursor, Pairs, digest, epoch_of, pop
from prefetch._state.generators import Key, Seed, numbered_seeds
from prefetch._state.history import Mark, PassLog
from prefetch._workers.calls import Call, CallWithGenerator, Listed, Listing, SeededCall
from prefetch._workers.options import WorkerOptions
from prefetch._workers.ordered_map import ordered_map
from prefetch._workers.tasks import Failure, PassOptions

T = TypeVar("T")
U = TypeVar("U")

# Half of these keep a worker busy until the thread that feeds it is scheduled. The other half let
# that thread wake less often, since each time it takes a core from a worker.
_AHEAD_PER_WORKER = 8


def keep(upstream: Stage[T], predicate: Callable[[T], object], name: str | None) -> Stage[T]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        return kept(scope.open(cursor))

    def kept(pairs: Pairs[T]) -> Pairs[T]:
        for pair in pairs:
            try:
                is_kept = bool(predicate(pair[0]))
            except Exception as error:
                note_stage(error, name)
                raise
            if is_kept:
                yield pair

    return upstream.then(
        name or f"filter({name_of(predicate)})",
        run,
        order=PASSES_CURSORS_ON,
        output=upstream.output.regrouped(),
    )


def map_items(
    upstream: Stage[T],
    fn: Callable[[T], U],
    worker_options: WorkerOptions,
    max_errors: int,
    name: str | None,
) -> Stage[U]:
    given_name = name

    def run(scope: Scope, cursor: Cursor) -> Pairs[U]:
        cursor, log = scope.log(cursor)
        keep_only_if_skipping(log, max_errors)
        pairs = scope.open(cursor)
        if log.kept:
            pairs = _less_earlier_skips(pairs, log)
        call = Call(fn)
        if worker_options.processes:
            call = SeededCall(fn)
            pairs = _keyed(scope, pairs, upstream.output)
        return _results(scope, worker_options, call, pairs, log, max_errors, given_name)

    length = unknown_length if max_errors else upstream.output.length
    output = upstream.output.remade()
    output = dataclasses.replace(output, length=length, indexed=upstream.output.indexed)
    name = name or f"map({name_of(fn)})"
    order = resumable("", per_item=True, skips=max_errors > 0)
    return upstream.then(
        name, run, order=order, execution=_execution(worker_options), output=output
    )


def random_map(
    upstream: Stage[T],
    fn: Callable[[T, np.random.Generator], U],
    seed: int,
    worker_options: WorkerOptions,
    name: str | None,
) -> Stage[U]:
    given_name = name
    number = upstream.random_stages()
    host = upstream.output.host_key

    def run(scope: Scope, cursor: Cursor) -> Pairs[U]:
        cursor, log = scope.log(cursor)
        cursor, done = pop(cursor, 0)
        key = ("random_map", seed, number, scope.place.branch, *scope.place.nesting, *host)
        keyed = _with_seeds(scope.open(cursor), key, done, not worker_options.processes)
        return _results(scope, worker_options, CallWithGenerator(fn), keyed, log, None, given_name)

    name = name or f"random_map({name_of(fn)})"
    order = resumable(
        f"random_map(seed={seed})",
        numbered=True,
        draws=name,
        items_left=lambda cursor: upstream.items_left(pop(cursor, 0)[0]),
    )
    output = dataclasses.replace(upstream.output.remade(), length=upstream.output.length)
    return upstream.then(
        name, run, order=order, execution=_execution(worker_options), output=output
    )


def _with_seeds(pairs: Pairs[T], key: Key, done: int, makes_seeds: bool) -> Pairs[Any]:
    """Processes make their own seeds, since the thread that feeds them is what limits them."""
    seeds: Iterator[Seed] = itertools.repeat(None)
    seeded_epoch = None
    for position, (item, after) in enumerate(pairs, done):
        epoch = epoch_of(after)
        if makes_seeds and epoch != seeded_epoch:
            seeds = numbered_seeds((*key, epoch), position)
            seeded_epoch = epoch
        yield (item, (*key, epoch, position), next(seeds)), (*after, position + 1)


def listed(
    upstream: Stage[T],
    fn: Callable[[T], Iterable[U]],
    worker_options: WorkerOptions,
    max_errors: int,
    name: str,
) -> Stage[Any]:
    """The first half of a `flat_map` on a pool: for each item, all that `fn` makes of it."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        pairs = _keyed(scope, scope.open(cursor), upstream.output)
        outcomes = _on_workers(scope, worker_options, Listing(fn), pairs, max_errors)
        return ((as_listed(scope, outcome), after) for outcome, after in outcomes)

    def as_listed(scope: Scope, outcome: Listed | Failure) -> Listed:
        if isinstance(outcome, Failure):
            return Listed("an item", [outcome])
        if outcome.are_keys:
            warn_of_keys(scope)
        return outcome

    return upstream.then(name, run, order=PASSES_CURSORS_ON, execution=_execution(worker_options))


def _less_earlier_skips(pairs: Pairs[T], log: PassLog) -> Pairs[T]:
    for step, (item, after) in enumerate(pairs, log.first):
        if step not in log.recalled:
            yield item, log.marked(after, step + 1)


def _results(
    scope: Scope,
    worker_options: WorkerOptions,
    call: Call,
    pairs: Pairs[Any],
    log: PassLog,
    max_errors: int | None,
    given_name: str | None,
) -> Pairs[Any]:
    """`max_errors` is None for a stage that never skips, and whose cursors have no mark."""
    budget = ErrorBudget(scope, log, max_errors or 0)
    marked = log.kept and max_errors is not None

    def skip(error: BaseException, after: Cursor) -> None:
        note_stage(error, given_name)
        mark: Mark = after[-1]
        budget.spend(error, mark.steps - 1 if marked else 0)

    def here() -> Pairs[Any]:
        fn = call.function
        for item, after in pairs:
            try:
                result = fn(item)
            except Exception as error:
                skip(error, after)
            else:
                yield result, after

    def settled(outcomes: Pairs[Any]) -> Pairs[Any]:
        for pair in outcomes:
            if type(pair[0]) is Failure:
                skip(pair[0].error, pair[1])
            else:
                yield pair

    if not scope.meter.workers:
        return here()
    return settled(_on_workers(scope, worker_options, call, pairs, max_errors or 0))


def _on_workers(
    scope: Scope, worker_options: WorkerOptions, call: Call, pairs: Pairs[Any], max_errors: int
) -> Pairs[Any]:
    pass_options = PassOptions((scope.label,), max_errors, single_items=True)
    return ordered_map(scope, worker_options, call, watched(scope, pairs), pass_options)


def _keyed(scope: Scope, pairs: Pairs[T], output: Output) -> Pairs[tuple[T, tuple[object, ...]]]:
    """Each item with a key for a process's global generators: its position, epoch included."""
    hosts = scope.only_for or (output.share and output.share.hosts)
    host = hosts.index if hosts else 0
    key = (scope.label, scope.place.branch, scope.place.nesting, host)
    return (((item, (key, digest(after))), after) for item, after in pairs)


def _execution(worker_options: WorkerOptions) -> Execution:
    return worker_options.execution(ahead=worker_options.count * _AHEAD_PER_WORKER)
