"""Stages that work on one item at a time."""

import contextlib
from collections.abc import Callable
from typing import Any

from absl import logging

from prefetch._devices.placement import Placement
from prefetch._runtime import pool
from prefetch._runtime.pool import Failure, Task
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs, Stage, name_of, pop
from prefetch._stages import draws
from prefetch._stages.holding import open_to_hold

# Half of these keep a worker busy until the thread that feeds it is scheduled. The other half let
# that thread wake less often, since each time it takes a core from a worker.
_AHEAD_PER_WORKER = 8


def apply(upstream: Stage, name: str, fn: Callable[[Any], Any], **traits: Any) -> Stage:
    """One of the library's own functions, on each item."""

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        return ((fn(item), after) for item, after in scope.open(cursor))

    return upstream.then(name, run, fresh=upstream.fresh, **traits)


def place(upstream: Stage, placement: Placement, ahead: int) -> Stage:
    fresh = upstream.fresh

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        # The settings decide the dtypes, so they must hold on the caller's thread too.
        put, call = placement.bind(ahead=ahead, private=fresh), scope.crew.settings.call
        return ((call(put, batch), after) for batch, after in scope.open(cursor))

    return upstream.then("to_device", run, check=placement.check)


def keep(upstream: Stage, predicate: Callable[[Any], object]) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        return (pair for pair in scope.open(cursor) if predicate(pair[0]))

    return upstream.then(f"filter({name_of(predicate)})", run, length=None)


def map_items(upstream: Stage, fn: Callable[[Any], Any], workers: int, max_errors: int) -> Stage:
    def run(scope: Scope, cursor: Cursor) -> Pairs:
        return _call(scope, fn, _open(scope, cursor), max_errors)

    length = None if max_errors else lambda n: n
    return upstream.then(f"map({name_of(fn)})", run, length=length, **_traits(workers))


def random_map(upstream: Stage, fn: Callable[[Any, Any], Any], seed: int, workers: int) -> Stage:
    ordinal = upstream.random_stages()

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        cursor, done = pop(cursor, 0)
        key = ("random_map", seed, ordinal, scope.branch)
        numbered = (
            ((item, after[0], position), (*after, position + 1))
            for position, (item, after) in enumerate(_open(scope, cursor), done)
        )
        return _call(scope, lambda job: fn(job[0], draws.generator(*key, *job[1:])), numbered, 0)

    name, order = f"random_map({name_of(fn)})", f"random_map(seed={seed})"
    return upstream.then(name, run, order=order, random=True, **_traits(workers))


class Allowance:
    """Counts errors against `max_errors`, for one pass of a stage."""

    def __init__(self, scope: Scope, max_errors: int) -> None:
        self._meter, self._most, self._used = scope.meter, max_errors, 0

    def spend(self, error: BaseException) -> None:
        """Logs a skip, or raises `error`."""
        if self._used == self._most or not isinstance(error, Exception):
            if self._used and isinstance(error, Exception):
                add_note(error, f"{self._meter.name} has already skipped max_errors={self._most}.")
            raise error
        self._used += 1
        self._meter.skips += 1
        what = " ".join([repr(error), *getattr(error, "__notes__", ())])
        name, used = self._meter.name, self._used
        logging.warning("prefetch: %s skipped %d of at most %d: %s", name, used, self._most, what)
        error.__traceback__ = None  # Its frames are in a cycle with it, and hold the items.


def add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        with contextlib.suppress(AttributeError):  # A frozen dataclass, say.
            error.add_note(note)


def _traits(workers: int) -> dict[str, Any]:
    return {"workers": workers, "buffer": workers * _AHEAD_PER_WORKER, "workers_option": "workers"}


def _open(scope: Scope, cursor: Cursor) -> Pairs:
    return open_to_hold(scope, cursor) if scope.meter.workers else scope.open(cursor)


def _call(scope: Scope, fn: Callable[[Any], Any], pairs: Pairs, max_errors: int) -> Pairs:
    if scope.meter.workers:
        tasks = ((Task(fn, (x,)), after) for x, after in pairs)
        outcomes = pool.run_on_workers(scope, tasks, burst=scope.meter.buffer // 2)
    else:
        outcomes = ((pool.attempt(fn, x), after) for x, after in pairs)
    return _settle(outcomes, Allowance(scope, max_errors))


def _settle(outcomes: Pairs, allowance: Allowance) -> Pairs:
    for pair in outcomes:
        if type(pair[0]) is Failure:
            allowance.spend(pair[0].error)
        else:
            yield pair
