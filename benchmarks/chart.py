"""Draws the README's chart from the results."""

import matplotlib.figure

from benchmarks import harness


def draw(results, path):
    shown = [r for r in results["workloads"].values() if r["scale"] == 1 and harness.best_rival(r)]
    figure = matplotlib.figure.Figure(figsize=(9, 1.1 + 0.36 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(shown):
        rival = harness.best_rival(result)
        middle, least, most = (min(max(x, 0.1), 100) for x in harness.versus(result, rival))
        axes.barh(row, middle - 1, 0.6, left=1, color="#2a78b5" if middle >= 1 else "#d1603d")
        axes.plot([least, most], [row, row], color="#222222", linewidth=1)
        label = f"{middle:.3g}x{' or more' if middle == 100 else ''}  {rival}"
        axes.text(1.01, row, label, va="center", fontsize=9, transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(shown)), [result["title"] for result in shown], fontsize=9)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("Median, and range over rounds. Right of 1x, prefetch is ahead.", fontsize=9)
    figure.suptitle(f"prefetch against the best rival ({results['machine']})", fontsize=10)
    figure.savefig(path, dpi=130, facecolor="white")
