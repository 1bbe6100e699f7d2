"""Names the stage that limits throughput, and the next thing to try."""

from typing import NamedTuple

from prefetch import _interpreter
from prefetch._cores import usable_cores
from prefetch._runtime.meter import PARTS, Counts, Meter

# A caller who waits for less of its time than this has nothing to gain from faster input.
_NEGLIGIBLE = 0.05

_CACHE = "If each epoch gives the same items and they fit in memory, add cache() after it."

_PART_NAMES = {"read": "reading records", "transform": "the transform", "collate": "collation"}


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
    # Threads that hog the GIL slow every other thread, which must not take the blame.
    lane = next((each for each in lanes if _hogs_the_gil(each, _total(lane))), lane)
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
    where = _slowest_part(slowest.counts)
    return bottleneck, f"{bottleneck} limits throughput{where}. {_remedy(slowest, lane)}"


def _hogs_the_gil(lane: Lane, period: float) -> bool:
    """Whether it is a pool of threads that about keeps pace, and all told uses about one core."""
    if len(lane) != 1 or not _interpreter.has_gil():
        return False
    seconds, meter, counts = lane[0]
    cpu = seconds * meter.workers * _busy(counts)
    are_threads = meter.workers > 1 and not meter.execution.processes
    return are_threads and seconds > period / 2 and period / 4 < cpu < 1.5 * period


def _busy(counts: Counts) -> float:
    """The share of a worker's time that is on a core."""
    return counts.cpu / max(counts.work, 1e-9)


def _slowest_part(counts: Counts) -> str:
    seconds = {part: getattr(counts, part) for part in PARTS}
    part = max(PARTS, key=seconds.__getitem__)
    if not seconds[part]:
        return ""
    return f", with {seconds[part] / sum(seconds.values()):.0%} of its time in {_PART_NAMES[part]}"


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
    if execution.transfers and slowest.counts.pinned < slowest.counts.sent / 2:
        return (
            "Its arrays are not pinned. That needs jax 0.10.2 or later, no PREFETCH_PIN=0 and no "
            "copy=False."
        )
    if execution.transfers:
        return (
            "The transfer is the limit, so send fewer bytes: keep images as uint8, and convert "
            "them in the step. If the source never changes a batch, pass copy=False."
        )
    return f"Move its slow part into map(fn, workers=4), or into a DataLoader's dataset. {_CACHE}"


def _for_workers(meter: Meter, counts: Counts) -> str:
    execution = meter.execution
    option = execution.workers_option
    cores = usable_cores()
    busy = _busy(counts)
    cores_used = meter.workers * busy
    has_gil = _interpreter.has_gil() and not execution.processes and cores > 1
    to_processes = "pass processes=True"
    if execution.only_threads:
        to_processes = "move it to a later map(fn, workers=4, processes=True)"
    if cores_used > 0.8 * cores:
        return f"Its workers fill every core. Make its work cheaper. {_CACHE}"
    # Python code that calls NumPy or Pillow leaves the GIL in part, so it may pass one core.
    if has_gil and meter.workers > 1 and cores_used > 0.5 and busy < 0.7:
        return (
            f"Its {meter.workers} threads use only {cores_used:.1f} cores, so unless they wait for "
            f"I/O, they are contending for the GIL. For that work, {to_processes}."
        )
    if execution.processes and cores_used < 0.25 * min(meter.workers, cores):
        return (
            "Its processes mostly wait, as for I/O, which threads do more cheaply. If its code is "
            f'thread-safe, pass processes=False and {option}="auto". If not, raise {option}.'
        )
    if execution.auto and execution.processes:
        return f"More workers would not help. Make its work cheaper. {_CACHE}"
    if execution.auto:
        return f"More threads would not help. If its work is Python, pass processes=True. {_CACHE}"
    auto = "" if execution.only_threads else f', or {option}="auto"'
    more = f"Give it more workers: {option}={max(2, 2 * meter.workers)}{auto}."
    if has_gil and (cores_used > 0.2 or not meter.workers):
        return f"{more} Python code holds the GIL, so for that, {to_processes}."
    return more
