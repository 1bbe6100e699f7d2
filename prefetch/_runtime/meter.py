"""Counts each stage's items and time. Each counter has one writer, so none needs a lock."""

import collections
import time
from collections.abc import Iterator
from typing import NamedTuple

from prefetch._devices.hosts import Share
from prefetch._runtime.traits import Execution

clock = time.perf_counter

PARTS = ("read", "transform", "collate")  # Of a loader's work.


class Counts(NamedTuple):
    """A meter's counters at one moment, or what they have gained between two."""

    items: int = 0
    seconds: float = 0.0
    work: float = 0.0
    cpu: float = 0.0
    skips: int = 0
    takes: int = 0
    fill: int = 0
    sent: int = 0
    pinned: int = 0
    read: float = 0.0
    transform: float = 0.0
    collate: float = 0.0

    def since(self, earlier: "Counts") -> "Counts":
        return Counts._make(now - then for now, then in zip(self, earlier))


class Opened(NamedTuple):
    """A pipeline or a stream that the user's function has returned."""

    share: Share | None
    meter: "Meter"


class Meter:
    """The counters of one stage in one stream. It does not keep the stage alive."""

    def __init__(self, name: str, execution: Execution, inputs: list["Meter"]) -> None:
        self.name = name
        self.execution = execution
        self.inputs = inputs
        self.workers = execution.workers  # How many it has now,
        self.buffer = execution.buffer  # and how far it reads ahead now.
        self.opened: Opened | None = None  # The latest.
        self.items = 0
        self.has_ended = False  # Whether it has reached the end of an epoch.
        self.skips = 0
        self.nested_skips: list[int] = []  # Of pipelines that it has opened, on any thread.
        self.seconds = 0.0  # Spent asking the stage for items, its inputs' time included.
        self.since = 0.0  # When the request now in progress began, or 0.
        self.work = 0.0  # Spent by its workers on the items that it has passed on,
        self.cpu = 0.0  # and how much of that on a core.
        self.parts: dict[str, float] = collections.defaultdict(float)  # Seconds, by `PARTS`.
        self.takes = 0  # Items taken from its buffer,
        self.fill = 0  # and the sum of how many it held at those moments.
        self.ready = 0  # With workers, the same sum for results that were finished.
        self.sent = 0  # Bytes of large arrays that it has sent to an accelerator,
        self.pinned = 0  # and how many of those from pinned memory.

    @property
    def is_plain_buffer(self) -> bool:
        """Whether the stage is only a `Channel`, with no workers."""
        return bool(self.buffer) and not self.workers

    def counts(self) -> Counts:
        seconds = self.seconds
        since = self.since
        pending = clock() - since if since else 0
        work = self.work
        if self.deepest_busy() is self:
            work += pending * self.workers
        items = self.takes if self.is_plain_buffer else self.items
        skips = self.skips + sum(self.nested_skips.copy())
        pinned = self.pinned  # First, so that it is never ahead of `sent`.
        return Counts(
            items,
            seconds + pending,
            work,
            self.cpu,
            skips,
            self.takes,
            self.ready if self.workers else self.fill,
            self.sent,
            pinned,
            *(self.parts[part] for part in PARTS),
        )

    def count_sent(self, nbytes: int, is_pinned: bool) -> None:
        self.sent += nbytes
        if is_pinned:
            self.pinned += nbytes

    def walk(self) -> Iterator["Meter"]:
        for meter in self.inputs:
            yield from meter.walk()
        yield self

    def opened_share(self) -> Share | None:
        """The share of the data in what this stage, or one before it, has opened."""
        for opened in filter(None, (meter.opened for meter in self.walk())):
            share = opened.share or opened.meter.opened_share()
            if share is not None:
                return Share(share.hosts, exact=False)
        return None

    def repeats_on_hosts(self) -> bool:
        """Whether items come from a loader that reads the same indices on every host."""
        if self.execution.hosts:
            return self.execution.hosts == "all"
        sources = self.inputs if self.opened is None else [*self.inputs, self.opened.meter]
        if self.opened is not None:  # A split of either the inputs or what they open is enough.
            if any(x.execution.hosts == "own" for source in sources for x in source.walk()):
                return False
        return any(source.repeats_on_hosts() for source in sources)

    def deepest_busy(self) -> "Meter":
        """The stage furthest upstream that this stage is waiting for."""
        for meter in self.inputs:
            if meter.since:
                return meter.deepest_busy()
        return self


class Reading(NamedTuple):
    """All the counters of a stream at one moment."""

    counts: dict[Meter, Counts]
    waited: float
    time: float


class Stopwatch:
    """Times the caller.

    Attributes:
        waited: Seconds in all that the caller has waited for items.
        since: When the wait now in progress began, or 0.
        startup: The counters as start-up ended, or None until then.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.waited = 0.0
        self.since = 0.0
        self.startup: Reading | None = None
        self._stopped_at = 0.0

    def stop(self) -> None:
        self._stopped_at = self._stopped_at or clock()

    def read(self) -> Reading:
        waited = self.waited
        since = self.since
        now = self._stopped_at or clock()
        if since:
            waited += now - since
        return Reading({meter: meter.counts() for meter in self.meter.walk()}, waited, now)
