"""Notices threads that are fighting over the GIL, and says so once."""

import contextlib
import math
import sys
import time
from functools import partial
from typing import NamedTuple

from absl import logging

from prefetch import _interpreter
from prefetch._batch.memory import usable_cores
from prefetch._runtime.meter import clock
from prefetch._runtime.scope import Scope

_GLANCE_SECONDS = 0.05
_FIRST_LOOK_SECONDS = 1.0
_LONGEST_INTERVAL_SECONDS = 60.0
# The threads limit the rate if this share of them is at work, and they use this much of a core.
_SATURATED = 0.7
_LEAST_CORES = 0.4
_SAMPLES = 30
_SAMPLE_SECONDS = 0.002
_MOSTLY_HELD = 0.7


class _Figures(NamedTuple):
    time: float
    work: float
    cpu: float


class Contention:
    """It belongs to a recipe, so that short epochs add up and the advice is not repeated.

    Attributes:
        due: When `look` is next to be called.
    """

    def __init__(self) -> None:
        self._watching = _interpreter.has_gil() and usable_cores() > 1 and sys.platform == "linux"
        self.due = 0.0
        self._interval = _FIRST_LOOK_SECONDS
        self._last = _Figures(0.0, 0.0, 0.0)
        self._sum = _Figures(0.0, 0.0, 0.0)

    def begin(self, scope: Scope) -> None:
        self._last = _figures(scope)
        self.due = self._last.time + _GLANCE_SECONDS if self._watching else math.inf

    def look(self, scope: Scope) -> None:
        last = self._last
        self.begin(scope)
        self._sum = _Figures(*(s + new - old for s, new, old in zip(self._sum, self._last, last)))
        elapsed, work, cpu = self._sum
        if elapsed < self._interval:
            return
        self._sum = _Figures(0.0, 0.0, 0.0)
        # Waiting for a disk looks the same in these figures, so they only call for a closer look.
        if work > _SATURATED * scope.meter.workers * elapsed and cpu > _LEAST_CORES * elapsed:
            self._interval = min(2 * self._interval, _LONGEST_INTERVAL_SECONDS)
            with contextlib.suppress(RuntimeError):  # The system has no thread to give.
                scope.run.threads.spawn("prefetch: GIL probe", partial(self._probe, scope))

    def _probe(self, scope: Scope) -> None:
        held = [_finds_gil_held() for _ in range(_SAMPLES) if not scope.cancelled]
        if len(held) >= _SAMPLES // 2 and sum(held) >= _MOSTLY_HELD * len(held) and self._watching:
            self._watching = False
            logging.warning(
                "prefetch: the work of %s holds the GIL, so its threads take turns on one core. "
                "Pass processes=True to use every core.",
                scope.meter.name,
            )


def _figures(scope: Scope) -> _Figures:
    return _Figures(clock(), scope.meter.work, scope.meter.cpu)


def _finds_gil_held() -> bool:
    """A thread that wakes to find the GIL taken goes to sleep a second time."""
    import resource  # Not on every system.

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    time.sleep(_SAMPLE_SECONDS)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before > 1
