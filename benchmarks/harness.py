"""Runs rivals in turns, checks that they deliver the same data, and compares them."""

import dataclasses
import functools
import gc
import statistics
import time
import zlib
from collections.abc import Callable

import jax
import numpy as np

OURS = "prefetch"
# A cost that is a difference can come out at or below 0. In a ratio it counts as this much.
RESOLUTION = {"ms": 0.1}


@dataclasses.dataclass
class Workload:
    """One job, and the ways to do it.

    runners: Ours is named `OURS`. A name in brackets is shown, but is not a rival.
    measure: Takes a runner, and gives one figure.
    digest: Takes a runner, and sums up its data in an untimed pass, which also warms it up.
    notes: Further figures, which `measure` and `digest` may add.
    """

    title: str
    unit: str
    runners: dict[str, Callable]
    measure: Callable[[Callable], float]
    digest: Callable[[Callable], object]
    notes: dict = dataclasses.field(default_factory=dict)


def compare(workload, rounds):
    digests = {name: workload.digest(runner) for name, runner in workload.runners.items()}
    if wrong := {name: d for name, d in digests.items() if d != digests[OURS]}:
        raise SystemExit(f"{workload.title}: the data of {wrong} is not {digests[OURS]}.")
    names = list(workload.runners)
    samples = {name: [] for name in names}
    for turn in range(rounds):
        for name in np.roll(names, turn).tolist():
            gc.collect()
            samples[name].append(float(f"{workload.measure(workload.runners[name]):.5g}"))
    return {"title": workload.title, "unit": workload.unit, "samples": samples, **workload.notes}


def versus(result, name):
    """Our advantage over a runner: of the medians, and the least and most in any one round."""
    ours, theirs = result["samples"][OURS], result["samples"][name]
    over, under = (ours, theirs) if result["unit"].endswith("/s") else (theirs, ours)

    def ratio(a, b):
        least = RESOLUTION.get(result["unit"], 0)
        return max(a, least) / max(b, least)

    each = list(map(ratio, over, under))
    return ratio(statistics.median(over), statistics.median(under)), min(each), max(each)


def best_rival(result):
    rivals = [name for name in result["samples"] if not name.startswith((OURS, "("))]
    return min(rivals, key=lambda name: versus(result, name)[0], default=None)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(result):
    lines = [f"{result['title']} ({result['unit']}: median, range, and our advantage)"]
    for name, values in result["samples"].items():
        spread = f"{number(min(values))} to {number(max(values))}"
        line = f"  {name:44} {number(statistics.median(values)):>10}  {spread:>22}"
        if name != OURS:
            line += "  {:.2f}x ({:.2f} to {:.2f})".format(*versus(result, name))
        lines.append(line + ("  <- best rival" if name == best_rival(result) else ""))
    notes = {k: v for k, v in result.items() if k not in ("title", "unit", "samples")}
    return "\n".join(lines + [f"  {key}: {value}" for key, value in notes.items()])


def rate(count):
    """A `measure`: how many of `count` things a runner gets through in a second."""

    def measure(runner):
        began, item = time.perf_counter(), None
        for item in runner():  # noqa: B007
            pass
        jax.block_until_ready(item)
        return count / (time.perf_counter() - began)

    return measure


def rows_digest(runner):
    """The count and a checksum of the examples, in whatever order. All must be on the devices."""
    count = total = 0
    for batch in runner():
        leaves = jax.tree.leaves(batch)
        assert all(len(leaf.devices()) == jax.local_device_count() for leaf in leaves)
        for fields in zip(*map(np.asarray, leaves)):
            count += 1
            total += zlib.crc32(b"".join(field.tobytes() for field in fields))
    return count, total


@functools.cache
def row_sharding():
    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), ("data",)), jax.P("data"))


def put(batch):
    return jax.device_put(batch, row_sharding())
