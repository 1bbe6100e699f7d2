"""Draws the README's chart: a few figures against the best peer's, won or lost."""

from collections.abc import Mapping

import matplotlib.figure

from benchmarks import tables
from benchmarks.harness import OURS, Result

# Each bar's label, and the title and the number of the column that it shows.
HEADLINES = {
    "Step on 154 MB batches, from a generator": ("154 MB from a generator", 0),
    "Step on 154 MB batches, from a shuffled array": ("154 MB gathered from a shuffled array", 0),
    "Step on small batches": ("Fashion-MNIST, gathered", 0),
    "Text, from JSONL to rows": ("From JSONL shards to rows, parsed by Python", 0),
    "JPEG files, cropped and resized": ("JPEG files, cropped and resized", 0),
    "Processes: JPEG decoding": ("Processes: JPEG decode and resize", 0),
    "Processes: large examples": ("Processes: 600 KB examples", 0),
    "Processes: memory, 1.28 million paths": ("1.28 million paths", 2),
    "Processes: first batch, 1.28 million paths": ("1.28 million paths", 0),
}
_WIDEST = 10


def draw(by_title: Mapping[str, Result], machine: str, path: str) -> None:
    with_peers = {title for title, result in by_title.items() if result["peers"]}
    labels = [label for label, (title, _) in HEADLINES.items() if title in with_peers]
    figure = matplotlib.figure.Figure(figsize=(9, 1 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for row, label in enumerate(labels):
        title, number = HEADLINES[label]
        result = by_title[title]
        column = tables.columns_of(result)[number]
        peer = tables.best_peer(result, column)
        ratio = tables.advantage(result, column, OURS, peer).middle
        axes.barh(row, ratio - 1, 0.6, left=1, color="#2a78b5" if ratio >= 1 else "#d1603d")
        text = f"{ratio:.2g}x {peer}" if ratio < 1 else f"{ratio:.1f}x {peer}"
        axes.text(1.02, row, text, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(labels)), labels)
    axes.set_xscale("log")
    axes.set_xlim(1 / _WIDEST, _WIDEST)
    axes.set_xticks([1 / 4, 1, 4], ["4x worse", "level", "4x better"])
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"prefetch against the best peer ({machine})", fontsize=11)
    figure.savefig(path, dpi=110, facecolor="white")
