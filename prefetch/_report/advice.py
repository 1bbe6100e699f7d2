"""Names the stage that limits throughput, and the next thing to try."""

from typing import NamedTuple

from prefetch import _interpreter
from prefetch._memory.memory import usable_cores
from prefetch._runtime.meter import Counts, Meter

# A caller who waits for less of its time than this has nothing to gain from faster input.
_NEGLIGIBLE = 0.05

_CACHE = "If each epoch gives the same items and they fit in memory, add cache() after it."


class Cost(NamedTuple):
    """The time that a stage takes for each item that the caller gets."""

    seconds: float
    meter: Meter
    counts: Counts


# What runs in series: the stages on one thread, or a pool.
Lane = list[Cost]


def judge(lanes: list[Lane], wait_fraction: float, step: float) -> tuple[str | None, str]:
    """The bottleneck and the advice. The first lane is the caller's, whose own work is `step`."""
    if wait_fraction < _NEGLIGIBLE:
        return None, "Input keeps up: a faster pipeline would gain nothing."
    lane = max(lanes, key=_total)
    slowest = max(lane, key=lambda cost: cost.seconds, default=None)
    bottleneck = None
    if slowest is not None and _total(lane) >= step / 2:
        bottleneck = slowest.meter.name
    if lane is lanes[0] and step > _total(lane) / 2:
        return bottleneck, (
            "Add prefetch() as the last stage, so that input is made while the step runs."
        )
    if slowest is None or bottleneck is None:
        return None, "Input is fast enough on average, but comes in bursts. Use a larger buffer."
    return bottleneck, f"{bottleneck} limits throughput. {_remedy(slowest, lane)}"


def _total(lane: Lane) -> float:
    return sum(cost.seconds for cost in lane)


def _remedy(slowest: Cost, lane: Lane) -> str:
    execution = slowest.meter.execution
    if execution.workers_option:
        return _for_workers(slowest.meter, slowest.counts)
    cuts = [max(_total(lane[:i]), _total(lane[i:])) for i in range(1, len(lane))]
    if cuts and min(cuts) < 0.8 * _total(lane):
        before = lane[cuts.index(min(cuts))].meter.name
        return f"Add prefetch() after {before}, so that the stages on each side run at once."
    if execution.transfers:
        return (
            "The transfer is the limit, so send fewer bytes: keep images as uint8, and convert "
            "them in the step. If the source never changes a batch, pass copy=False."
        )
    return f"Move its slow part into map(fn, workers=4), or into a DataLoader's dataset. {_CACHE}"


def _for_workers(meter: Meter, counts: Counts) -> str:
    option = meter.execution.workers_option
    cores = usable_cores()
    if meter.workers > 1:
        cores_used = meter.workers * counts.cpu / max(counts.work, 1e-9)
        share_the_gil = _interpreter.has_gil() and not meter.execution.processes
        if share_the_gil and cores > 1 and 0.6 < cores_used < 1.25:
            return (
                f"Its {meter.workers} workers share one core's time, so they are contending for "
                "the GIL. Do that work with processes=True, or use free-threaded Python."
            )
        if cores_used > 0.8 * cores:
            return f"Its workers fill every core. Make its work cheaper. {_CACHE}"
    if meter.execution.auto:
        if meter.execution.processes:
            return f"More workers would not help. Make its work cheaper. {_CACHE}"
        return f"More threads would not help. If its work is Python, pass processes=True. {_CACHE}"
    return f'Give it more workers: {option}={max(2, 2 * meter.workers)}, or {option}="auto".'
