"""Picks items from several pipelines, by weight."""

import itertools
import math
import numbers
import reprlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import ENDLESS, ONE_AT_A_TIME, Setting, combined, joined, resumable
from prefetch._state.cursor import Cursor, Pairs, SharedTuple, epoch_of, is_start, pop, start_of
from prefetch._state.randomness import make_key, random_bits

T = TypeVar("T")

Shares = tuple[float, ...]
Weights = Sequence[float] | Mapping[str, float]
Schedule = Callable[[int], Weights]
Stop = Literal["first", "all"]

# The inputs' names, sorted, or for a list of inputs their places in it.
Names = tuple[Any, ...]


def mix(
    inputs: Mapping[Any, Stage[T]], weights: Weights | Schedule | None, seed: int, stop: Stop
) -> Stage[T]:
    """`inputs` are keyed by their names or their places."""
    names = tuple(sorted(inputs))
    stages = tuple(inputs[name] for name in names)
    is_named = isinstance(names[0], str)
    key = ("mix", seed, 0 if is_named else sum(stage.random_stages() for stage in stages))
    if weights is None:
        weights = dict.fromkeys(names, 1.0) if is_named else [1.0] * len(names)
    shares = None if callable(weights) else _shares_of(weights, names)
    # An input that has ended is tried again if a count of its `take` or `repeat` changes.
    setting: tuple[Any, ...] = (shares, tuple(map(_counts_in, stages)))
    if is_named:
        setting += (names,)
    chances = weights if callable(weights) else shares or ()
    repeats = {name: stage.output.repeats for name, stage in zip(names, stages)}

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        return _Mixer(scope, cursor, chances, repeats, key).items(stop)

    def items_left(cursor: Cursor) -> float | None:
        if shares is None:
            return None
        _, (epoch, _, _, cursors, _, *saved_names) = pop(cursor, (0, 0, 0, (), ()))
        saved_order = saved_names[0][1:] if saved_names else names
        saved = dict(zip(saved_order, SharedTuple(cursors).entries))
        starts = [saved.get(name, start_of(epoch)) for name in names]
        picked_from = itertools.compress(zip(stages, starts), shares)
        counts = [0 if at is None else stage.items_left(at) for stage, at in picked_from]
        is_exact = stop == "all" or len(counts) == 1 or set(counts) == {ENDLESS}
        return combined(sum, counts) if is_exact else None

    order = resumable(
        f"mix({'named' if is_named else len(inputs)} inputs, seed={seed}, stop={stop})",
        setting=Setting("its weights", lambda: setting, _text),
        numbered=True,
        varies_by_epoch=True,
        drifts=stop == "all",
        input_names=names if is_named else (),
    )
    output = joined([stage.output for stage in stages], items_left)
    return Stage("mix", run, stages, order, ONE_AT_A_TIME, output)


def _shares_of(weights: Iterable[Any], names: Names) -> Shares:
    given = _in_order(weights, names)
    is_valid = all(isinstance(weight, numbers.Real) and float(weight) >= 0 for weight in given)
    total = sum(map(float, given)) if is_valid else 0.0
    if not 0 < total < math.inf:
        raise ValueError(
            f"weights must be finite, not negative and not all 0, but are {reprlib.repr(given)}."
        )
    return tuple(float(weight) / total for weight in given)


def _in_order(weights: Iterable[Any], names: Names) -> list[Any]:
    if isinstance(names[0], str):
        if not isinstance(weights, Mapping) or weights.keys() != set(names):
            raise ValueError(
                f"weights must be a dict with the keys {list(names)}, not {reprlib.repr(weights)}."
            )
        return [weights[name] for name in names]
    if isinstance(weights, Mapping | set | frozenset):
        raise TypeError(
            f"weights must be a list in the order of the pipelines, not {weights!r}. Or pass "
            "the pipelines as a dict too."
        )
    given = list(weights)
    if len(given) != len(names):
        raise ValueError(f"mix has {len(given)} weights for {len(names)} pipelines.")
    return given


class _Mixer(Generic[T]):
    """One epoch of a mix. Each input goes on from its own cursor, whatever its weight has been.

    A replay picks among the inputs that the mix had then, so `which` counts among `_names`.
    """

    def __init__(
        self,
        scope: Scope,
        cursor: Cursor,
        weights: Shares | Schedule,
        repeats: dict[Any, float],
        key: tuple[object, ...],
    ) -> None:
        cursor, self._log = scope.log(cursor)
        self._places = {name: place for place, name in enumerate(repeats)}
        self._shifts = {name: scope.shift_of(place) for name, place in self._places.items()}
        self._latest = epoch_of(cursor)
        _, entry = pop(cursor, (self._latest, 0, 0, (), (), (None,)))
        epoch, picks, items, cursors, ended, *saved_names = entry
        self._scope = scope
        self._weights = weights
        self._repeats = repeats
        self._key = make_key(*key, scope.place.branch, *scope.place.nesting, epoch)
        self._epoch: int = epoch
        self._picks: int = picks  # `items`, and the picks that found their input empty.
        self._items: int = items
        self._names: Names = saved_names[0][1:] if saved_names else tuple(repeats)
        self._cursors = SharedTuple(cursors)
        self._ended: tuple[tuple[int, object], ...] = ended  # With each one's counts at the time.
        self._checksum: int = self._log.check or 0  # Of the inputs chosen so far.
        self._opened: dict[object, Pairs[T]] = {}
        shares, _ = self._take_up_setting()
        for which in self._choices(shares or [1.0] * len(self._names)):
            if self._names[which] in self._places:
                self._input(which)

    def items(self, stop: Stop) -> Pairs[T]:
        while True:
            shares, until = self._take_up_setting()
            if shares is None:
                shares = self._scheduled()
                until = self._picks + 1
            choices = self._choices(shares)
            if not choices:
                return
            *edges, total = itertools.accumulate(shares[which] for which in choices)
            while self._picks < until:
                point = random_bits(self._key, self._picks) / 2**64 * total
                which = choices[bisect_right(edges, point)]
                pair = self._read_from(which)
                if pair is None:
                    if stop == "first":
                        return
                    break
                yield pair

    def _take_up_setting(self) -> tuple[Shares | None, float]:
        """The shares for the next pick, or None for a schedule's, and the pick where they end."""
        (shares, self._counts, *named), until = self._log.setting_at(self._picks)
        names = named[0] if named else tuple(self._places)
        # No entry of a cursor may begin with a string.
        self._saved_names = ((None, *names),) if named else ()
        if names != self._names:
            self._change_inputs(names)
        if self._counts is not None:
            self._ended = tuple(
                (which, counts)
                for which, counts in self._ended
                if counts == self._counts[which] or self._cursors.entries[which] is None
            )
        return shares, until

    def _change_inputs(self, names: Names) -> None:
        cursors = dict(zip(self._names, self._cursors.entries))
        ended = [(self._names[which], counts) for which, counts in self._ended]
        self._names = names
        self._ended = tuple((names.index(name), counts) for name, counts in ended if name in names)
        self._cursors = SharedTuple(
            cursors.get(name, start_of(self._epoch + self._shifts.get(name, 0))) for name in names
        )

    def _scheduled(self) -> Shares:
        """If the saved schedule is gone or has changed, the checksum tells whether it matters."""
        names = tuple(self._places)
        weights = self._weights
        if callable(weights):
            weights = _shares_of(weights(self._items), names)
        shares = dict(zip(names, weights))
        return tuple(shares.get(name, 0.0) for name in self._names)

    def _choices(self, shares: Sequence[float]) -> list[int]:
        ended = dict(self._ended)
        return [which for which, share in enumerate(shares) if share and which not in ended]

    def _input(self, which: int) -> Pairs[T]:
        name = self._names[which]
        if name not in self._opened:
            if name not in self._places:
                raise ValueError(
                    f"The mix has lost its input {name!r}, some of whose items a later stage held "
                    "when the state was saved. Keep it with a weight of 0, and remove it on a "
                    "later resume."
                )
            self._opened[name] = self._scope.open(self._cursors.entries[which], self._places[name])
        return self._opened[name]

    def _read_from(self, which: int) -> tuple[T, Cursor] | None:
        ended_before = self._picks in self._log.recalled
        pair = None if ended_before else next(self._input(which), None)
        self._picks += 1
        if self._log.kept:
            self._check_replay(which)
        if pair is None:
            self._log.note(self._picks - 1)
            self._ended += ((which, self._counts[which]),)
            if not ended_before and self._scope.context.rules >= 3:
                self._check_not_empty(which)
            return None
        item, after = pair
        self._items += 1
        cursors = self._cursors.with_entry(which, after)
        self._latest = max(self._latest, after[0] - self._shifts[self._names[which]])
        entry = (self._epoch, self._picks, self._items, cursors, self._ended, *self._saved_names)
        return item, self._log.marked((self._latest, entry), self._picks, self._checksum)

    def _check_replay(self, which: int) -> None:
        self._checksum = (self._checksum * 1_000_003 + which + 1) % (2**31 - 1)
        reached = self._log.history.reached
        if reached and self._picks == self._log.replay_until and self._checksum != reached.check:
            raise ValueError(
                f"The mix had a schedule of weights when the state was saved, {self._items + 1} "
                "items in. A later stage is reading those items again, and the weights now pick "
                "other inputs. Keep the old schedule up to there, and change it after."
            )

    def _check_not_empty(self, which: int) -> None:
        name = self._names[which]
        if self._repeats[name] and is_start(self._cursors.entries[which]):
            raise ValueError(
                f"Input {name!r} of the mix is empty, so its repeat() cannot supply its share of "
                "the items. Give it data, or a weight of 0."
            )


def _counts_in(stage: Stage[Any]) -> tuple[float | None, ...]:
    counts = (each.order.count for each in stage.walk() if each.order.count is not None)
    return tuple(None if count == ENDLESS else count for count in counts)


def _text(setting: tuple[Any, ...]) -> str:
    shares, _, *named = setting
    if shares is None:
        return f"a schedule for {list(named[0])}" if named else "a schedule"
    parts = [f"{share:.12g}" for share in shares]
    if named:
        parts = [f"{name}: {part}" for name, part in zip(named[0], parts)]
    return f"[{', '.join(parts)}]"
