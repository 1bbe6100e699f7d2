"""Works out each stage's own cost, between two readings of the counters."""

import weakref
from typing import NamedTuple

from prefetch._report import advice
from prefetch._report.advice import Cost, Lane
from prefetch._report.report import Report, StageReport
from prefetch._runtime.meter import PARTS, Counts, Meter, Reading, Stopwatch


class Period(NamedTuple):
    """What a report covers.

    Attributes:
        counted_from: Where the counts of items and skips start.
        timed_from: Where the times start: the same, but never before start-up is over.
    """

    counted_from: dict[Meter, Counts]
    timed_from: dict[Meter, Counts]
    end: dict[Meter, Counts]
    waited: float
    elapsed: float


class Reporter:
    """Makes the reports of one stream, and remembers when each one that is still held was made."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._readings: dict[int, Reading] = {}

    def report(self, since: Report | None) -> Report:
        if since is not None and id(since) not in self._readings:
            raise ValueError(
                "since must be an earlier report of this same stream, as report() returned it."
            )
        earlier = None if since is None else self._readings[id(since)]
        startup = self._stopwatch.startup
        now = self._stopwatch.read()
        report = build(self._stopwatch.meter, _period(earlier, startup, now))
        self._readings[id(report)] = now
        weakref.finalize(report, self._readings.pop, id(report))
        return report


def build(last: Meter, period: Period) -> Report:
    lanes: list[Lane] = [[]]
    rows = tuple(_visit(last, period, 1.0, lanes[0], lanes))
    senders = [_gain(x, period.counted_from, period) for x in last.walk() if x.execution.transfers]
    sent, pinned = sum(x.sent for x in senders), sum(x.pinned for x in senders)
    pinning = (min(1.0, pinned / max(1, sent)) if senders else None, max(0, sent - pinned))
    if period.elapsed <= 0:
        too_few = "Too few items have been read to tell where time goes."
        return Report(0.0, None, rows, too_few, *pinning)
    items = _gain(last, period.timed_from, period).items
    step = (period.elapsed - period.waited) / max(1, items)
    # Clamped for rounding, and since another thread may be between two counters.
    wait_fraction = min(1.0, max(0.0, period.waited / period.elapsed))
    bottleneck, next_step = advice.judge(lanes, wait_fraction, step)
    return Report(wait_fraction, bottleneck, rows, next_step, *pinning)


def _period(earlier: Reading | None, startup: Reading | None, now: Reading) -> Period:
    counted_from = earlier.counts if earlier else {}
    if startup is None:
        return Period(counted_from, counted_from, now.counts, 0.0, 0.0)
    start = earlier if earlier and earlier.time >= startup.time else startup
    waited = now.waited - start.waited
    return Period(counted_from, start.counts, now.counts, waited, now.time - start.time)


def _gain(meter: Meter, start: dict[Meter, Counts], period: Period) -> Counts:
    return period.end[meter].since(start.get(meter, Counts()))


def _visit(
    meter: Meter, period: Period, demand: float, lane: Lane, lanes: list[Lane]
) -> list[StageReport]:
    """The rows up to `meter`. One item for the caller takes `demand` of this stage's items."""
    start = period.timed_from
    if not meter.since and not _gain(meter, start, period).items:
        start = period.counted_from  # It has done nothing since start-up, so is judged on that.
    own = _gain(meter, start, period)
    inputs = [_gain(each, start, period) for each in meter.inputs]
    seconds = own.work if meter.buffer else own.seconds - sum(each.seconds for each in inputs)
    per_item = max(0.0, seconds) / max(1, own.items)
    if meter.workers:
        lanes.append([Cost(demand * per_item / meter.workers, meter, own)])
    elif not meter.buffer:
        lane.insert(0, Cost(demand * per_item, meter, own))
    if meter.buffer:
        lane = []
        lanes.append(lane)
    rows = []
    for each, counts in zip(meter.inputs, inputs):
        # What a buffer has read ahead is not demand.
        ratio = counts.items / own.items if own.items else 1
        if meter.buffer:
            ratio = min(1, ratio) if meter.workers else 1
        rows += _visit(each, period, demand * ratio, lane, lanes)
    counted = _gain(meter, period.counted_from, period)
    fill = None
    if meter.buffer:
        fill = min(1.0, max(0, counted.fill) / max(1, counted.takes) / meter.buffer)
    parts = {x: getattr(own, x) / max(1, own.items) for x in PARTS if getattr(own, x)}
    rows.append(
        StageReport(meter.name, counted.items, per_item, meter.workers, counted.skips, fill, parts)
    )
    return rows
