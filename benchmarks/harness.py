"""Runs rivals in turns, after checking that they deliver the same data."""

import contextlib
import dataclasses
import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict

OURS = "prefetch"

Source = Callable[[], Iterable[Any]]
Figures = dict[str, float]  # By the name of their column.


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the command line says about sizes and rivals."""

    scale: int
    smoke: bool
    peers: tuple[str, ...]
    fashion_mnist: str

    def size(self, usual: int, tiny: int) -> int:
        """A size that grows with `scale`."""
        return self.fixed(usual, tiny) * self.scale

    def fixed(self, usual: int, tiny: int) -> int:
        """A size that does not."""
        return tiny if self.smoke else usual

    def seconds(self, usual: float) -> float:
        return 0 if self.smoke else usual


class Column(NamedTuple):
    """A figure. One that is not `compared` is given without ratios."""

    name: str
    more_is_better: bool
    compared: bool = True


@dataclasses.dataclass
class Workload:
    """One job, and the ways to do it. A runner is whatever `measure` and `digest` take.

    Attributes:
        title: Unique over all suites.
        columns: The figures that `measure` gives.
        ours: This library's runners. Ratios are for the first.
        peers: Other libraries, doing the same job.
        references: Floors, ceilings and loops by hand, which are shown but are not rivals.
        measure: Takes one turn.
        digest: Sums up a runner's data in an untimed pass, which also warms it up.
        rounds: Turns for each runner.
        compared: Those of ours that are like for like with the peers.
        with_baseline: Those of ours that an earlier revision runs too.
        notes: Further findings, which `measure` and `digest` may add.
    """

    title: str
    columns: Sequence[Column]
    ours: Mapping[str, Any]
    peers: Mapping[str, Any]
    references: Mapping[str, Any]
    measure: Callable[[Any], Figures]
    digest: Callable[[Any], object]
    rounds: int = 5
    compared: Sequence[str] = (OURS,)
    with_baseline: Sequence[str] = (OURS,)
    notes: dict[str, str] = dataclasses.field(default_factory=dict)


class Result(TypedDict):
    """What is kept in JSON. `baselines` maps a runner of ours to its earlier self."""

    title: str
    columns: list[Column]
    ours: list[str]
    peers: list[str]
    baselines: dict[str, str]
    compared: list[str]
    samples: dict[str, dict[str, list[float]]]
    notes: dict[str, str]


class Contestant(Protocol):
    def digest(self) -> object: ...

    def measure(self) -> Figures: ...


class Local(NamedTuple):
    """A runner in this process."""

    workload: Workload
    runner: Any

    def digest(self) -> object:
        return self.workload.digest(self.runner)

    def measure(self) -> Figures:
        try:
            return self.workload.measure(self.runner)
        finally:
            gc.collect()  # Some peers stop their threads only then.


def compare(workload: Workload, rounds: int, earlier: Mapping[str, Contestant], rev: str) -> Result:
    """Measures every runner, and those of ours that are in `earlier` at revision `rev` too."""
    runners = {**workload.ours, **workload.peers, **workload.references}
    contestants: dict[str, Contestant] = {
        name: Local(workload, runner) for name, runner in runners.items()
    }
    baselines = {name: f"{name}, at {rev}" for name in earlier}
    contestants |= {baselines[name]: each for name, each in earlier.items()}
    _check_same_data(contestants)
    names = list(contestants)
    samples: dict[str, dict[str, list[float]]] = {name: {} for name in names}
    for turn in range(rounds):
        first = turn * len(names) // rounds
        for name in names[first:] + names[:first]:
            for column, value in contestants[name].measure().items():
                samples[name].setdefault(column, []).append(float(f"{value:.5g}"))
    return Result(
        title=workload.title,
        columns=list(workload.columns),
        ours=list(workload.ours),
        peers=list(workload.peers),
        baselines=baselines,
        compared=list(workload.compared),
        samples=samples,
        notes=workload.notes,
    )


def _check_same_data(contestants: Mapping[str, Contestant]) -> None:
    """A digest of None is from a runner that has no data of its own, or that checks it itself."""
    digests = {name: each.digest() for name, each in contestants.items()}
    given = [digest for digest in digests.values() if digest is not None]
    if any(digest != given[0] for digest in given):
        raise ValueError(f"The runners deliver different data: {digests}")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextlib.contextmanager
def opened(source: Source) -> Iterator[Iterator[Any]]:
    items = iter(source())
    try:
        yield items
    finally:
        if hasattr(items, "close"):
            items.close()


def whole_pass(column: Column, count: int) -> Callable[[Source], Figures]:
    """A `measure`: how many of the `count` things in a pass it gets through in a second."""

    def measure(source: Source) -> Figures:
        began = time.perf_counter()
        for _ in source():
            pass
        return {column.name: count / (time.perf_counter() - began)}

    return measure


def seconds_per_call(call: Callable[[], object], least: int, seconds: float) -> float:
    """The mean over at least `least` calls and at least `seconds`."""
    began = time.perf_counter()
    calls = 0
    while calls < least or time.perf_counter() - began < seconds:
        call()
        calls += 1
    return (time.perf_counter() - began) / calls
