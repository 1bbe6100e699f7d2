"""Turns the counters into a report: where the time goes, and what to do about it."""

import dataclasses
import os
import sys
from typing import NamedTuple

from prefetch._runtime.meter import Counts, Meter, clock

# A caller who waits for less of its time than this has nothing to gain from faster input.
_NEGLIGIBLE = 0.05


@dataclasses.dataclass(frozen=True)
class StageReport:
    """One row of a `Report`.

    Attributes:
        name: The stage, with the name of its function.
        items: How many items it has passed on.
        seconds_per_item: Its own time for one, without its inputs' and without start-up.
        workers: How many threads share that work; 0 if it has none of its own.
        skips: How many items or records it has left out.
        fill: For a stage that reads ahead, how full it was on average when read, from 0 to 1.
    """

    name: str
    items: int
    seconds_per_item: float
    workers: int
    skips: int
    fill: float | None


@dataclasses.dataclass(frozen=True)
class Report:
    """Where a stream's time has gone. `print` it for a table and a next step.

    JAX launches steps asynchronously, so a caller who waits does not prove an idle device.

    Attributes:
        wait_fraction: The share of time that the caller has spent waiting for items, from its
            second request on.
        bottleneck: The name of the stage that limits throughput, or None if the caller does.
        stages: A row for each stage, sources first.
        advice: One next step.
    """

    wait_fraction: float
    bottleneck: str | None
    stages: tuple[StageReport, ...]
    advice: str

    def __str__(self) -> str:
        width = max(len(stage.name) for stage in self.stages)
        lines = [
            f"The caller waited for input {self.wait_fraction:.0%} of the time.",
            f"{'stage':{width}}     items   ms/item  workers  skips  fill",
        ]
        for s in self.stages:
            fill = "-" if s.fill is None else f"{s.fill:.0%}"
            lines.append(
                f"{s.name:{width}} {s.items:9} {s.seconds_per_item * 1e3:9.3f} "
                f"{s.workers or '-':>8} {s.skips:6} {fill:>5}"
            )
        return "\n".join([*lines, self.advice])


class Stopwatch:
    """Times the caller."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.waited = self.since = self._began = self._ended = 0.0

    def start(self) -> None:
        """Marks the end of start-up."""
        for meter in self.meter.walk():
            meter.startup = meter.counts()
        self.waited, self._began = 0.0, clock()

    def stop(self) -> None:
        self._ended = self._ended or clock()

    def report(self) -> Report:
        waited, since, began = self.waited, self.since, self._began
        now = self._ended or clock()
        waited += now - since if since else 0
        return build(self.meter, waited, now - began if began else 0)


class _Cost(NamedTuple):
    """The time that a stage takes for each item that the caller gets."""

    seconds: float
    meter: Meter


def build(last: Meter, waited: float, elapsed: float) -> Report:
    # A lane is what runs in series: the stages on one thread, or a pool. The first is the caller's.
    lanes: list[list[_Cost]] = [[]]
    rows = tuple(_visit(last, 1.0, lanes[0], lanes))
    if elapsed <= 0:
        return Report(0.0, None, rows, "Too few items have been read to tell where time goes.")
    share = min(1.0, max(0.0, waited / elapsed))
    if share < _NEGLIGIBLE:
        return Report(share, None, rows, "Input keeps up: a faster pipeline would gain nothing.")
    lane = max(lanes, key=_total)
    slowest = max(lane, default=_Cost(0.0, last), key=lambda cost: cost.seconds).meter
    step = (elapsed - waited) / max(1, last.counts().items - last.startup.items)
    caller_is_slow = _total(lane) < step / 2
    if lane is lanes[0] and step > _total(lane) / 2:
        advice = "Add prefetch() as the last stage, so that input is made while the step runs."
    elif caller_is_slow:
        advice = "Input is fast enough on average, but comes in bursts. Use a larger buffer."
    else:
        advice = f"{slowest.name} limits throughput. {_remedy(slowest, lane)}"
    return Report(share, None if caller_is_slow else slowest.name, rows, advice)


def _total(lane: list[_Cost]) -> float:
    return sum(cost.seconds for cost in lane)


def _visit(
    meter: Meter, demand: float, lane: list[_Cost], lanes: list[list[_Cost]]
) -> list[StageReport]:
    """The rows up to `meter`, of whose items the caller needs `demand` for each of its own."""
    # A stage that has done nothing since start-up is judged on start-up.
    settled = bool(meter.since) or meter.counts().items > meter.startup.items
    own = _counts(meter, settled)
    inputs = [_counts(each, settled) for each in meter.inputs]
    seconds = own.work if meter.buffer else own.seconds - sum(each.seconds for each in inputs)
    per_item = max(0.0, seconds) / max(1, own.items)
    if meter.workers:
        lanes.append([_Cost(demand * per_item / meter.workers, meter)])
    elif not meter.buffer:
        lane.insert(0, _Cost(demand * per_item, meter))
    if meter.buffer:
        lanes.append(lane := [])
    rows = []
    for each, counts in zip(meter.inputs, inputs):
        # What a buffer has read ahead is not demand.
        ratio = 1 if meter.buffer or not own.items else counts.items / own.items
        rows += _visit(each, demand * ratio, lane, lanes)
    fill = min(1.0, meter.fill / max(1, meter.takes) / meter.buffer) if meter.buffer else None
    items = meter.counts().items
    return [*rows, StageReport(meter.name, items, per_item, meter.workers, meter.skips, fill)]


def _counts(meter: Meter, settled: bool) -> Counts:
    counts = meter.counts()
    return Counts._make(a - b for a, b in zip(counts, meter.startup)) if settled else counts


def _remedy(slowest: Meter, lane: list[_Cost]) -> str:
    option, workers = slowest.workers_option, slowest.workers
    if workers > 1:
        counts = slowest.counts()
        cores_used = workers * counts.cpu / max(counts.work, 1e-9)
        if 0.6 < cores_used < 1.25 and _cores() > 1 and _has_gil():
            return (
                f"Its {workers} workers share one core's time, so they are contending for the "
                f"GIL. Use fewer ({option}=1), or free-threaded Python."
            )
        if cores_used > 0.8 * _cores():
            return "Its workers fill every core. Make its work cheaper, or do it ahead of time."
    if option:
        return f"Give it more workers: {option}={max(2, 2 * workers)}."
    cuts = [max(_total(lane[:i]), _total(lane[i:])) for i in range(1, len(lane))]
    if cuts and min(cuts) < 0.8 * _total(lane):
        before = lane[cuts.index(min(cuts))].meter.name
        return f"Add prefetch() after {before}, so that the stages on each side run at once."
    return "Move its slow part into map(fn, workers=4), or into a DataLoader's dataset."


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())
