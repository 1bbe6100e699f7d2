"""`Report` and its rows, as users see them."""

import dataclasses
import html
from typing import Any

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
        bottleneck: The name of the stage that limits throughput, or None if the caller does.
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

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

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
