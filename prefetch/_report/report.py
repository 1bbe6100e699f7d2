"""`Report`, and how each stage's own cost is worked out from two readings of the counters."""

import dataclasses
import weakref
from typing import Any, NamedTuple

from prefetch._report import advice
from prefetch._report.advice import Cost, Lane
from prefetch._runtime.meter import PARTS, Counts, Meter, Reading, Stopwatch

_FIGURES = ("items", "seconds_per_item", "workers", "skips", "fill")


@dataclasses.dataclass(frozen=True)
class StageReport:
    """One row of a `Report`.

    Attributes:
        name: The stage, with the name of its function. A second of one name gains `#2`, and a
            stage within a named input of a mix begins with that name, as in `books/map(parse)`.
        items: How many items it has passed on.
        seconds_per_item: Its own time for one, without its inputs' and without start-up.
        workers: How many workers share that work now; 0 if it has none of its own.
        skips: How many items or records it has left out.
        fill: For a stage that reads ahead, the average share of its buffer that was ready when
            an item was asked for, from 0 to 1. Near 0, its reader is starved.
        parts: For a loader, `seconds_per_item` split into `"read"`, `"transform"` and `"collate"`.
    """

    name: str
    items: int
    seconds_per_item: float
    workers: int
    skips: int
    fill: float | None
    parts: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)


@dataclasses.dataclass(frozen=True)
class Report:
    """Where a stream's time has gone. `print` it for a table and a next step.

    JAX launches steps asynchronously, so a caller who waits does not prove an idle device.

    Attributes:
        wait_fraction: The share of time that the caller has spent waiting for items, from its
            second request on.
        bottleneck: The name of the stage that limits throughput, or None if none does, as when the
            caller waits less than 5% of the time.
        stages: A row for each stage, sources first.
        advice: One next step.
        pinned_fraction: Of the bytes in arrays of 1 MiB or more, the share that went to an
            accelerator from pinned memory. 0 on CPU, and None if the stream has no device stage.
        unpinned_bytes: How many such bytes went to an accelerator from other memory.
    """

    wait_fraction: float
    bottleneck: str | None
    stages: tuple[StageReport, ...]
    advice: str
    pinned_fraction: float | None = None
    unpinned_bytes: int = 0

    def metrics(self) -> dict[str, float]:
        """The figures as a flat dict of numbers, for a logger.

        Examples:
            >>> stream = iter(prefetch.Pipeline(range(3), name="numbers"))
            >>> next(stream), stream.report().metrics()["numbers/items"]
            (0, 1)

        The keys are `wait_fraction`, `pinned_fraction` if there is one, and for each stage
        `<name>/items`, `/seconds_per_item`, `/workers`, `/skips` and, if it reads ahead, `/fill`.
        A loader adds `/read_seconds_per_item`, and the same for its other `parts`.
        """
        metrics = {"wait_fraction": self.wait_fraction}
        if self.pinned_fraction is not None:
            metrics["pinned_fraction"] = self.pinned_fraction
        for stage in self.stages:
            figures = {name: getattr(stage, name) for name in _FIGURES}
            figures |= {f"{part}_seconds_per_item": x for part, x in stage.parts.items()}
            metrics |= {f"{stage.name}/{name}": x for name, x in figures.items() if x is not None}
        return metrics

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """What IPython and notebooks show."""
        printer.text(str(self))

    def __str__(self) -> str:
        width = max(len("  transform"), *(len(stage.name) for stage in self.stages))
        lines = [
            f"The caller waited for input {self.wait_fraction:.0%} of the time.",
            f"{'stage':{width}}     items   ms/item  workers  skips  fill",
        ]
        for stage in self.stages:
            fill = "-" if stage.fill is None else f"{stage.fill:.0%}"
            lines.append(
                f"{stage.name:{width}} {stage.items:9} {stage.seconds_per_item * 1e3:9.3f} "
                f"{stage.workers or '-':>8} {stage.skips:6} {fill:>5}"
            )
            for part, seconds in stage.parts.items():
                lines.append(f"{'  ' + part:{width}} {seconds * 1e3:19.3f}")
        if self.pinned_fraction:
            lines.append(
                f"Large arrays went from pinned memory: {self.pinned_fraction:.0%} of their bytes."
            )
        elif self.unpinned_bytes:
            lines.append(
                "Nothing went from pinned memory, so transfers are slower than they could be."
            )
        return "\n".join([*lines, self.advice])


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
