"""Draws the README's chart: each like-for-like figure against the best peer's, won or lost."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import matplotlib.figure

from benchmarks import tables
from benchmarks.harness import OURS, Result

_NARROWEST = 1 / 8
_WIDEST = 16


class Bar(NamedTuple):
    label: str
    peer: str
    advantage: tables.Advantage


def draw(results: Iterable[Result], machine: str, path: str) -> None:
    bars = [bar for result in results if result["peers"] for bar in _bars(result)]
    figure = matplotlib.figure.Figure(figsize=(11, 1.1 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for row, bar in enumerate(bars):
        middle, least, most = (min(max(x, _NARROWEST), _WIDEST) for x in bar.advantage)
        axes.barh(row, middle - 1, 0.6, left=1, color="#2a78b5" if middle >= 1 else "#d1603d")
        axes.plot([least, most], [row, row], color="#222222", linewidth=1)
        label = f"{bar.advantage.middle:.3g}x  {bar.peer}"
        axes.text(1.01, row, label, va="center", fontsize=9, transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars], fontsize=9)
    axes.set_xscale("log")
    axes.set_xlim(_NARROWEST, _WIDEST)
    ticks = [0.25, 0.5, 1, 2, 4, 8]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(len(bars), -1)
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("Median, and range over rounds. Right of 1x, prefetch is ahead.", fontsize=9)
    figure.suptitle(f"prefetch against the best peer ({machine})", fontsize=10)
    figure.savefig(path, dpi=120, facecolor="white")


def _bars(result: Result) -> Iterator[Bar]:
    columns = [column for column in tables.columns_of(result) if column.charted]
    for ours in result["charted"]:
        for column in columns:
            label = result["title"]
            if len(result["charted"]) > 1:
                label += ours.removeprefix(OURS)
            if len(columns) > 1:
                label += f": {column.name.partition(',')[0].lower()}"
            peer = tables.best_peer(result, column)
            yield Bar(label, peer, tables.advantage(result, column, ours, peer))
