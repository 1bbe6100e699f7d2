"""Stages that work on one item at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from prefetch._batch.ownership import IMMUTABLE
from prefetch._errors import add_note, note_stage
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Runner, Stage, name_of
from prefetch._runtime.traits import ONE_AT_A_TIME, PASSES_CURSORS_ON, Order, Output, resumable
from prefetch._stages.skipping import ErrorBudget
from prefetch._state.cursor import Cursor, Pairs, digest, epoch_of, is_start, pop
from prefetch._state.history import Mark
from prefetch._state.randomness import Key, Seed, numbered_seeds
from prefetch._workers.calls import (
    Call,
    CallWithGenerator,
    ItemTask,
    Listed,
    Listing,
    snapshot_of_result,
)
from prefetch._workers.options import WorkerOptions
from prefetch._workers.ordered_map import ordered_map
from prefetch._workers.tasks import EpochOptions, Failure

T = TypeVar("T")
U = TypeVar("U")

# Half of these keep a worker busy until the thread that feeds it is scheduled. The other half let
# that thread wake less often, since each time it takes a core from a worker.
_AHEAD_PER_WORKER = 8


class MapOptions(NamedTuple):
    """The arguments that `map`, `random_map` and `flat_map` share, once checked."""

    name: str
    workers: WorkerOptions
    max_errors: int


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
        execution=ONE_AT_A_TIME,
        output=upstream.output.regrouped(),
    )


def map_items(upstream: Stage[T], fn: Callable[[T], U], options: MapOptions) -> Stage[U]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[U]:
        skips = _Skips(scope, cursor, options.max_errors)
        pairs = skips.without_earlier(scope.open(skips.cursor))
        call = Call(fn, scope.meter.name, _takes_snapshots(scope))
        if not scope.meter.workers:
            return _plain_loop(scope, call, pairs, skips)
        tasks = _tasks(scope, pairs, upstream.output, options.workers.processes)
        return skips.settled(_on_workers(scope, options, call, tasks))

    order = resumable("", per_item=True, skips=options.max_errors > 0)
    return _map_stage(upstream, options, run, order)


def _plain_loop(scope: Scope, call: Call, pairs: Pairs[Any], skips: "_Skips") -> Pairs[Any]:
    """Inlined `Call.run`: this is the hot path."""
    fn = call.fn
    takes_snapshots = call.takes_snapshots
    for number, pair in enumerate(pairs):
        try:
            result = [fn(pair[0])]
        except Exception as error:
            call.blame(error, pair[0])
            skips.spend_on_item(error, number, pair[1])
            continue
        if takes_snapshots and type(result[0]) not in IMMUTABLE:
            yield snapshot_of_result(result, pair, scope.memory.for_next_batch()), pair[1]
        else:
            yield result.pop(), pair[1]


def random_map(
    upstream: Stage[T], fn: Callable[[T, np.random.Generator], U], seed: int, options: MapOptions
) -> Stage[U]:
    number = upstream.random_stages()
    host = upstream.output.host_key

    def run(scope: Scope, cursor: Cursor) -> Pairs[U]:
        skips = _Skips(scope, cursor, options.max_errors)
        cursor, done = pop(skips.cursor, 0)
        key = ("random_map", seed, number, scope.place.branch, *scope.place.nesting, *host)
        tasks = _with_seeds(scope.open(cursor), key, done, options.workers.processes)
        call = CallWithGenerator(fn, scope.meter.name, _takes_snapshots(scope))
        return skips.settled(_on_workers(scope, options, call, skips.without_earlier(tasks)))

    order = resumable(f"random_map(seed={seed})", numbered=True)
    return _map_stage(upstream, options, run, order)


def _with_seeds(pairs: Pairs[Any], key: Key, done: int, processes: bool) -> Pairs[ItemTask]:
    """Processes make their own seeds, since the thread that feeds them is what limits them."""
    seeds: Iterator[Seed] = itertools.repeat(None)
    seeded_epoch = None
    for position, pair in enumerate(pairs, done):
        epoch = epoch_of(pair[1])
        if not processes and epoch != seeded_epoch:
            seeds = numbered_seeds((*key, epoch), position)
            seeded_epoch = epoch
        box = pair[:1] if processes else pair
        yield (box, (*key, epoch, position), next(seeds)), (*pair[1], position + 1)


def listed(upstream: Stage[T], fn: Callable[[T], Iterable[U]], options: MapOptions) -> Stage[Any]:
    """The first half of a `flat_map` on a pool: for each item, all that `fn` makes of it."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        tasks = _tasks(scope, scope.open(cursor), upstream.output, options.workers.processes)
        listing = Listing(fn, options.name, False)
        listing.rules = scope.context.rules
        outcomes = _on_workers(scope, options, listing, tasks)
        return ((Listed("an item", [x]) if type(x) is Failure else x, at) for x, at in outcomes)

    return _map_stage(upstream, options, run, PASSES_CURSORS_ON)


def _map_stage(upstream: Stage[Any], options: MapOptions, run: Runner[U], order: Order) -> Stage[U]:
    def items_left(cursor: Cursor) -> float | None:
        return upstream.items_left(pop(cursor, 0)[0] if order.description else cursor)

    execution = options.workers.execution(ahead=options.workers.count * _AHEAD_PER_WORKER)
    execution = execution._replace(holds=False)  # Workers do, through their buffer.
    is_indexed = upstream.output.indexed and order.per_item
    output = upstream.output.remade()._replace(indexed=is_indexed)
    if not options.max_errors:
        output = output._replace(items_left=items_left)
    return upstream.then(options.name, run, order=order, execution=execution, output=output)


class _Skips(ErrorBudget):
    """The errors of one epoch of a map: those that it skips now, and those from before a resume."""

    def __init__(self, scope: Scope, cursor: Cursor, max_errors: int) -> None:
        super().__init__(scope, cursor, max_errors)
        self._counts_all = is_start(self.cursor) and not (scope.leaves_out or self.log.recalled)

    def without_earlier(self, pairs: Pairs[T]) -> Pairs[T]:
        log = self.log
        if not log.kept:
            return pairs
        steps = enumerate(pairs, log.first)
        return (
            (x, log.marked(at, step + 1)) for step, (x, at) in steps if step not in log.recalled
        )

    def settled(self, outcomes: Pairs[Any]) -> Pairs[Any]:
        for number, pair in enumerate(outcomes):
            if type(pair[0]) is Failure:
                self.spend_on_item(pair[0].error, number, pair[1])
            else:
                yield pair

    def spend_on_item(self, error: BaseException, number: int, after: Cursor) -> None:
        if self._counts_all and isinstance(error, Exception):
            add_note(error, f"That is item {number} of the stage's input, counting from 0.")
        mark: Mark = after[-1]
        self.spend(error, mark.steps - 1 if self.log.kept else 0)


def _takes_snapshots(scope: Scope) -> bool:
    return scope.place.held or (scope.meter.workers > 0 and not scope.place.promised)


def _on_workers(
    scope: Scope, options: MapOptions, call: Call, tasks: Pairs[ItemTask]
) -> Pairs[Any]:
    epoch_options = EpochOptions((scope.label,), options.max_errors, single_items=True)
    return ordered_map(scope, options.workers, call, tasks, epoch_options)


def _tasks(scope: Scope, pairs: Pairs[Any], output: Output, processes: bool) -> Pairs[ItemTask]:
    """A process seeds its global RNGs by the item's position, epoch included."""
    if not processes:
        return (((pair, (), None), pair[1]) for pair in pairs)
    hosts = scope.only_for or (output.share and output.share.hosts)
    key = (scope.label, scope.place.branch, scope.place.nesting, hosts.index if hosts else 0)
    return ((((item,), (key, digest(after)), None), after) for item, after in pairs)
