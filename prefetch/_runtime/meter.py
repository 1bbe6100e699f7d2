"""Counts each stage's items and time. Each counter has one writer, so none needs a lock."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from prefetch._runtime.stage import Stage

clock = time.perf_counter


class Counts(NamedTuple):
    items: int = 0
    seconds: float = 0.0
    work: float = 0.0
    cpu: float = 0.0


class Meter:
    """The counters of one stage in one stream. It does not keep the stage alive."""

    def __init__(self, stage: Stage) -> None:
        self.name, self.buffer = stage.name, stage.buffer
        self.workers, self.workers_option = stage.workers, stage.workers_option
        self.inputs = [Meter(each) for each in stage.inputs]
        self.items = 0
        self.skips = 0
        self.seconds = 0.0  # Spent asking the stage for items, its inputs' time included.
        self.since = 0.0  # When the request now in progress began, or 0.
        self.work = 0.0  # Spent by its workers on the items that it has passed on,
        self.cpu = 0.0  # and how much of that on a core.
        self.takes = 0  # Items taken from its buffer,
        self.fill = 0  # and the sum of how many it held at those moments.
        self.startup = Counts()

    def counts(self) -> Counts:
        seconds, since = self.seconds, self.since
        items = self.takes if self.buffer and not self.workers else self.items
        pending = clock() - since if since else 0
        stuck = pending * self.workers if self.deepest_busy() is self else 0
        return Counts(items, seconds + pending, self.work + stuck, self.cpu)

    def walk(self) -> Iterator["Meter"]:
        for meter in self.inputs:
            yield from meter.walk()
        yield self

    def deepest_busy(self) -> "Meter":
        """The stage that this one is waiting for, in the end."""
        return next((meter.deepest_busy() for meter in self.inputs if meter.since), self)
