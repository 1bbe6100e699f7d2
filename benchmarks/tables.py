"""Ratios, and results as Markdown."""

import statistics
from typing import NamedTuple

from benchmarks.harness import Column, Result


class Advantage(NamedTuple):
    """Above 1, ours is better: the ratio of the medians, and the least and most in one round."""

    middle: float
    least: float
    most: float


def advantage(result: Result, column: Column, ours: str, other: str) -> Advantage:
    over = result["samples"][ours][column.name]
    under = result["samples"][other][column.name]
    if not column.more_is_better:
        over, under = under, over
    each = [a / b for a, b in zip(over, under)]
    return Advantage(statistics.median(over) / statistics.median(under), min(each), max(each))


def best_peer(result: Result, column: Column) -> str:
    ours = result["ours"][0]
    return min(result["peers"], key=lambda peer: advantage(result, column, ours, peer).middle)


def columns_of(result: Result) -> list[Column]:
    return [Column(*column) for column in result["columns"]]


def markdown(result: Result) -> str:
    columns = columns_of(result)
    lines = [
        f"### {result['title']}",
        "",
        _row("", *(column.name for column in columns)),
        _row("---", *["--:"] * len(columns)),
    ]
    for name in result["samples"]:
        label = f"**{name}**" if name in result["ours"] else name
        lines.append(_row(label, *(_cell(result, column, name) for column in columns)))
    compared = [column for column in columns if column.compared]
    rounds = len(result["samples"][result["ours"][0]][columns[0].name])
    lines += ["", f"- Rounds: {rounds}"]
    if result["peers"]:
        for ours in result["compared"]:
            rivals = {column: best_peer(result, column) for column in compared}
            ratios = [f"{_ratio(result, c, ours, peer)} {peer}" for c, peer in rivals.items()]
            lines.append(f"- {ours}, against the best peer: {'; '.join(ratios)}")
    for ours, earlier in result["baselines"].items():
        ratios = [_ratio(result, column, ours, earlier) for column in compared]
        lines.append(f"- Against {earlier}: {'; '.join(ratios)}")
    lines += [f"- {name}: {note}" for name, note in result["notes"].items()]
    return "\n".join(lines)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(result: Result, column: Column, name: str) -> str:
    median = statistics.median(result["samples"][name][column.name])
    text = f"{float(f'{median:.3g}'):,.0f}" if median >= 100 else f"{median:.3g}"
    if name == result["ours"][0] or not column.compared:
        return text
    return f"{text} ({advantage(result, column, result['ours'][0], name).middle:.2f}x)"


def _ratio(result: Result, column: Column, ours: str, other: str) -> str:
    return "{:.2f}x ({:.2f} to {:.2f})".format(*advantage(result, column, ours, other))
