"""Finds the number of threads that gets the most done, by trying other numbers as the work runs."""

import dataclasses
import itertools
from typing import NamedTuple

FIRST = 4
MOST = 128

# A measurement lasts this long at least, and until each thread has done a few parts.
_WINDOW_SECONDS = 0.1
_PARTS_PER_THREAD = 2
# Few parts say little, so it waits for this many, unless they are very slow.
_ENOUGH_PARTS = 16
_ENOUGH_SECONDS = 0.4

# With fewer of its threads at work than this, the pool is not what limits the rate.
_SATURATED = 0.75

# Threads have a cost, so more must do better by a margin, and fewer need only do nearly as well.
_GAIN = 1.08
_LOSS = 0.97

# A rate that has moved by this factor means that the work has changed.
_CHANGE = 1.35
# After a fall by this factor it tries the first size again: climbing is quicker than descending.
_COLLAPSE = 4
_BENEFIT_OF_DOUBT = 0.7
_MOST_REST = 16
_STEPS = (2, 1 / 2, 3 / 2, 2 / 3)


class Totals(NamedTuple):
    """A pool's counters at one moment."""

    seconds: float
    parts: int
    busy_seconds: float


@dataclasses.dataclass
class LearnedSize:
    """Where a recipe's next pass begins."""

    threads: int = FIRST


class Sizer:
    """Climbs while that pays, and then tries a step up or down at growing intervals.

    Attributes:
        size: How many threads should work now.
        best: The size that it returns to after a trial.
    """

    def __init__(self, size: int = FIRST) -> None:
        self.size = size
        self.best = size
        self._best_rate = 0.0
        self._peak_rate = 0.0
        self._steps = itertools.cycle(_STEPS)
        self._step = 1.0
        self._rest = 0  # Windows between two trials,
        self._resting = 0  # and how many of them are left.
        self._failures = 0
        self._in_doubt = False
        self._opened: Totals | None = None
        self._changed_at: Totals | None = None
        self._begun_before = size

    def observe(self, now: Totals) -> None:
        """To be called often. It may change `size`."""
        if self._opened is None:
            self._await_steady_state(now)
            return
        seconds = now.seconds - self._opened.seconds
        parts = now.parts - self._opened.parts
        if not self._is_enough(parts, seconds):
            return
        at_work = (now.busy_seconds - self._opened.busy_seconds) / seconds
        before = self.size
        if self.size == self.best:
            self._judge_best(parts / seconds, at_work)
        else:
            self._judge_trial(parts / seconds)
        self._opened = now
        if self.size != before:
            self._opened = None
            self._changed_at = now
            self._begun_before = max(before, self.size)

    def _is_enough(self, parts: int, seconds: float) -> bool:
        if parts < _ENOUGH_PARTS and seconds < _ENOUGH_SECONDS:
            return False
        wanted = _PARTS_PER_THREAD * self.size
        overdue = parts > 0 and self._best_rate * seconds > _COLLAPSE * wanted
        return seconds >= _WINDOW_SECONDS and (parts >= wanted or overdue)

    def _await_steady_state(self, now: Totals) -> None:
        """The parts that were begun at the old size say nothing about the new one."""
        if self._changed_at is None:
            self._changed_at = now
        if now.parts - self._changed_at.parts >= self._begun_before:
            self._opened = now

    def _judge_best(self, rate: float, at_work: float) -> None:
        earlier = self._best_rate
        saturated = at_work > _SATURATED * self.size
        has_changed = earlier > 0 and not 1 / _CHANGE < rate / earlier < _CHANGE
        # Once, a fall with idle threads is put down to a caller who has paused.
        self._in_doubt = has_changed and not saturated and not self._in_doubt
        if self._in_doubt:
            return
        self._best_rate = rate
        if has_changed:
            self._start_afresh()
        self._peak_rate = max(self._peak_rate, earlier, rate)
        if rate * _COLLAPSE < self._peak_rate and self.best > 2 * FIRST:
            self._peak_rate = rate
            self._step = 1 / 2
            self._best_rate = rate * _BENEFIT_OF_DOUBT
            self.size = FIRST
            return
        if self._resting:
            self._resting -= 1
            return
        for step in itertools.islice(self._steps, len(_STEPS)):
            if (step < 1 or saturated) and self._try(step):
                return

    def _judge_trial(self, rate: float) -> None:
        needed = _GAIN if self.size > self.best else _LOSS
        if rate > needed * self._best_rate:
            self.best = self.size
            self._best_rate = rate
            self._start_afresh()
            self._try(self._step)
            return
        self.size = self.best
        self._failures += 1
        if self._failures >= len(_STEPS):
            self._rest = min(_MOST_REST, 2 * self._rest + 2)
        self._resting = self._rest

    def _start_afresh(self) -> None:
        self._failures = 0
        self._rest = 0
        self._resting = 0

    def _try(self, step: float) -> bool:
        self._step = step
        self.size = min(MOST, max(1, round(self.best * step)))
        return self.size != self.best
