"""Draws items from several pipelines, by weight."""

import collections
import itertools
import math
import numbers
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ENDLESS, Execution, Setting, joined, resumable
from prefetch._state.cursor import Cursor, Pair, Pairs, epoch_of, is_start, pop, start_of
from prefetch._state.draws import draw, make_key

T = TypeVar("T")

Shares = tuple[float, ...]
Schedule = Callable[[int], Sequence[float]]
Stop = Literal["first", "all"]


def shares_of(weights: Iterable[Any], count: int) -> Shares:
    if isinstance(weights, Mapping | set | frozenset):
        raise TypeError(f"weights must be a list in the order of the pipelines, not {weights!r}.")
    given = list(weights)
    if len(given) != count:
        raise ValueError(f"mix has {len(given)} weights for {count} pipelines.")
    valid = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in given)
    if not valid or not any(given):
        raise ValueError(f"weights must be finite, not negative and not all 0, but are {given}.")
    total = sum(map(float, given))
    return tuple(float(weight) / total for weight in given)


def mix(inputs: Sequence[Stage[T]], weights: Shares | Schedule, seed: int, stop: Stop) -> Stage[T]:
    _warn_of_shared_draws(inputs)
    key = ("mix", seed, sum(stage.random_stages() for stage in inputs))
    shares = None if callable(weights) else weights
    # An input that has ended is tried again if a count of its `take` or `repeat` changes.
    setting = (shares, tuple(_counts_in(stage) for stage in inputs))
    repeats = [stage.output.repeats for stage in inputs]

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        return _Mixer(scope, cursor, weights, repeats, key).items(stop)

    def length() -> float | None:
        if shares is None:
            return None
        lengths = [stage.output.length() for stage, share in zip(inputs, shares) if share]
        known = [n for n in lengths if n is not None]
        if len(known) < len(lengths):
            return None
        exact = stop == "all" or len(known) == 1 or min(known) == ENDLESS
        return sum(known) if exact else None

    def change_from(saved: tuple[Shares | None, object]) -> str:
        if _text(saved[0]) == _text(shares):
            return ""
        return f"its weights from {_text(saved[0])} to {_text(shares)}"

    order = resumable(
        f"mix({len(inputs)} inputs, seed={seed}, stop={stop})",
        setting=Setting(lambda: setting, change_from),
        numbered=True,
        draws="mix",
    )
    output = joined([stage.output for stage in inputs], length)
    return Stage("mix", run, tuple(inputs), order, Execution(), output)


class _Mixer(Generic[T]):
    """One pass of a mix. Each input goes on from its own cursor, whatever its weight has been."""

    def __init__(
        self,
        scope: Scope,
        cursor: Cursor,
        weights: Shares | Schedule,
        repeats: list[float],
        key: tuple[object, ...],
    ) -> None:
        cursor, self._log = scope.log(cursor)
        self._shifts = [scope.shift_of(which) for which in range(len(repeats))]
        self._latest = epoch_of(cursor)
        starts = [start_of(self._latest + shift) for shift in self._shifts]
        _, (epoch, draws, items, cursors, ended) = pop(cursor, (self._latest, 0, 0, starts, ()))
        self._scope = scope
        self._weights = weights
        self._repeats = repeats
        self._key = make_key(*key, scope.place.branch, *scope.place.nesting, epoch)
        self._epoch: int = epoch
        self._draws: int = draws  # One more than `items` for each that found its input empty.
        self._items: int = items
        self._cursors: list[Any] = list(cursors)
        self._ended: tuple[tuple[int, object], ...] = ended  # With each one's counts at the time.
        self._checksum: int = self._log.check or 0  # Of the inputs chosen so far.
        self._opened: dict[int, Pairs[T]] = {}
        shares, _ = self._take_up_setting()
        for which in self._choices(shares or [1.0] * len(repeats)):
            self._input(which)

    def items(self, stop: Stop) -> Pairs[T]:
        while True:
            shares, until = self._take_up_setting()
            if shares is None:
                shares = self._scheduled()
                until = self._draws + 1
            choices = self._choices(shares)
            if not choices:
                return
            *edges, total = itertools.accumulate(shares[which] for which in choices)
            while self._draws < until:
                which = choices[bisect_right(edges, draw(self._key, self._draws) / 2**64 * total)]
                pair = self._draw_from(which)
                if pair is None:
                    if stop == "first":
                        return
                    break
                yield pair

    def _take_up_setting(self) -> tuple[Shares | None, float]:
        """The shares for the next draw, or None for a schedule's, and the draw where they end."""
        (shares, self._counts), until = self._log.setting_at(self._draws)
        if self._counts is not None:
            self._ended = tuple(
                (which, counts)
                for which, counts in self._ended
                if counts == self._counts[which] or self._cursors[which] is None
            )
        if shares is None and not callable(self._weights):
            return self._weights, until  # The schedule is gone. The checksum tells if it matters.
        return shares, until

    def _scheduled(self) -> Shares:
        assert callable(self._weights)
        return shares_of(self._weights(self._items), len(self._cursors))

    def _choices(self, shares: Sequence[float]) -> list[int]:
        ended = dict(self._ended)
        return [which for which, share in enumerate(shares) if share and which not in ended]

    def _input(self, which: int) -> Pairs[T]:
        if which not in self._opened:
            self._opened[which] = self._scope.open(self._cursors[which], which)
        return self._opened[which]

    def _draw_from(self, which: int) -> Pair[T] | None:
        ended_before = self._draws in self._log.recalled
        pair = None if ended_before else next(self._input(which), None)
        self._draws += 1
        if self._log.kept:
            self._check_replay(which)
        if pair is None:
            self._log.note(self._draws - 1)
            self._ended += ((which, self._counts[which]),)
            self._warn_if_empty(which)
            return None
        item, after = pair
        self._items += 1
        self._cursors[which] = after
        self._latest = max(self._latest, after[0] - self._shifts[which])
        entry = (self._epoch, self._draws, self._items, tuple(self._cursors), self._ended)
        return item, self._log.marked((self._latest, entry), self._draws, self._checksum)

    def _check_replay(self, which: int) -> None:
        self._checksum = (self._checksum * 1_000_003 + which + 1) % (2**31 - 1)
        reached = self._log.history.reached
        if reached and self._draws == self._log.replay_until and self._checksum != reached.check:
            raise ValueError(
                f"The mix had a schedule of weights when the state was saved, {self._items + 1} "
                "items in. A later stage is reading those items again, and the weights now give "
                "other draws. Keep the old schedule up to there, and change it after."
            )

    def _warn_if_empty(self, which: int) -> None:
        repeats = self._repeats[which]
        if repeats == ENDLESS or (repeats and is_start(self._cursors[which])):
            self._scope.run.warn_once(
                "empty",
                f"Input {which} of the mix is empty under repeat, so the mix ends there, or with "
                "stop='all' goes on without it. Give it data, or a weight of 0.",
            )


def _counts_in(stage: Stage[Any]) -> tuple[float | None, ...]:
    counts = (each.order.count for each in stage.walk() if each.order.count is not None)
    return tuple(None if count == ENDLESS else count for count in counts)


def _text(shares: Shares | None) -> str:
    if shares is None:
        return "a schedule"
    return f"[{', '.join(f'{share:.12g}' for share in shares)}]"


def _warn_of_shared_draws(inputs: Sequence[Stage[Any]]) -> None:
    users = collections.defaultdict(list)
    for which, last in enumerate(inputs):
        for name in {name for stage in last.walk() for name in stage.order.shared_draws}:
            users[name].append(which)
    for name, which_ones in sorted(users.items()):
        if len(which_ones) > 1:
            warnings.warn(
                f"Inputs {which_ones[0]} and {which_ones[1]} of the mix both have {name}, so they "
                "share their permutations and draws. Give each input its own seed=.",
                RuntimeWarning,
                stacklevel=4,
            )
            return
