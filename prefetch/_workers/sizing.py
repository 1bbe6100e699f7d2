"""Finds the number of threads that gets the most done, by trying other numbers as the work runs."""

import dataclasses
import itertools
import math
from typing import NamedTuple

FIRST = 4
MOST = 128

# A measurement lasts this long at least, and until each thread has done a few parts.
_WINDOW_SECONDS = 0.1
_PARTS_PER_THREAD = 2

# With fewer of its threads at work than this, the pool is not what limits the rate.
_SATURATED = 0.75

# Threads have a cost, so more must do better by a margin, and fewer need only do nearly as well.
_GAIN = 1.08
_LOSS = 0.97

# One window's rate is noisy. A trial ends after its n-th window if it is this far from a tie.
_MARGINS = (1.35, 1.2, 1.1, 1.0)
_SMOOTHING = 0.3
# After a failed trial it waits long enough for trials to cost this share of the throughput.
_TRIAL_BUDGET = 0.04
_MOST_REST = 16

# A rate that stays this factor away for two windows means that the work has changed.
_CHANGE = 1.5
# After a fall by this factor it tries the first size again: climbing is quicker than descending.
_COLLAPSE = 4
_BENEFIT_OF_DOUBT = 0.7
_STEPS = (2, 3 / 2, 1 / 2, 2 / 3)


class Totals(NamedTuple):
    """A pool's counters at one moment."""

    seconds: float
    parts: int
    busy_seconds: float


@dataclasses.dataclass
class LearnedSize:
    """Where a stage's next pass begins."""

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
        self._trial_rates: list[float] = []
        self._windows_to_wait = 0
        self._failures = 0
        self._last_outlier = 1.0  # The last window's rate over the usual one, if that was far off.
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
        ratio = rate / (self._best_rate or rate)
        if 1 / _CHANGE < ratio < _CHANGE:
            self._last_outlier = 1.0
            self._best_rate = rate / ratio * (1 + _SMOOTHING * (ratio - 1))
        elif (ratio - 1) * (self._last_outlier - 1) > 0:
            self._adopt(rate)
        else:  # Once may be noise, or a caller who has paused.
            self._last_outlier = ratio
            return
        self._peak_rate = max(self._peak_rate, self._best_rate)
        if rate * _COLLAPSE < self._peak_rate and self.best > 2 * FIRST:
            self._peak_rate = rate
            self._step = 1 / 2
            self._best_rate = rate * _BENEFIT_OF_DOUBT
            self.size = FIRST
            return
        if self._windows_to_wait:
            self._windows_to_wait -= 1
            return
        for step in itertools.islice(self._steps, len(_STEPS)):
            if (step < 1 or at_work > _SATURATED * self.size) and self._try(step):
                return

    def _judge_trial(self, rate: float) -> None:
        self._trial_rates.append(rate)
        windows = len(self._trial_rates)
        ratio = sum(self._trial_rates) / windows / self._best_rate
        tie = _GAIN if self.size > self.best else _LOSS
        margin = _MARGINS[windows - 1]
        if tie / margin < ratio < tie * margin:
            return
        self._trial_rates.clear()
        if ratio > tie:
            self._adopt(ratio * self._best_rate)
            self._try(self._step)
            return
        self.size = self.best
        self._failures += 1
        to_make_up = math.ceil(windows * max(0, 1 - ratio) / _TRIAL_BUDGET)
        back_off = 2 * max(0, self._failures - len(_STEPS) + 1)
        self._windows_to_wait = min(_MOST_REST, max(to_make_up, back_off))

    def _adopt(self, rate: float) -> None:
        """Takes the present size and `rate` as the ones to beat."""
        self.best = self.size
        self._best_rate = rate
        self._last_outlier = 1.0
        self._failures = self._windows_to_wait = 0

    def _try(self, step: float) -> bool:
        self._step = step
        self.size = min(MOST, max(1, round(self.best * step)))
        return self.size != self.best
