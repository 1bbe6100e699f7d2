"""`unbatch`: each row of each batch, as an example."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from prefetch._batch import leaves, tree
from prefetch._interop import lazy_jax, pytorch
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import resumable
from prefetch._stages.holding import ReplayWindow
from prefetch._state.cursor import Cursor, Pairs
from prefetch._types import Batch, Path


def unbatch(upstream: Stage[Batch]) -> Stage[Any]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        return examples(ReplayWindow(scope, cursor))

    def examples(window: ReplayWindow[Batch]) -> Pairs[Any]:
        given = window.stage_state or 0
        for segment in window.segments():
            for held in segment:
                total, rows = _rows_of(held[2])
                for count, row in enumerate(itertools.islice(rows, given, None), given + 1):
                    yield row, window.cursor(held if count < total else None, count)
                given = 0

    axis = max(0, upstream.output.batch_axis - 1)
    output = dataclasses.replace(upstream.output.regrouped(), batch_axis=axis)
    return upstream.then("unbatch", run, order=resumable("unbatch", replays=True), output=output)


def _rows_of(batch: Batch) -> tuple[int, Iterator[Any]]:
    fields: list[tuple[Path, Any]] = []
    build = tree.flatten(batch, _is_column, fields, for_jax=True)
    columns = {path: _column(value, path) for path, value in fields}
    total = _common_length({path: len(each) for path, each in columns.items() if each is not None})
    parts: list[Iterable[Any]] = [
        itertools.repeat(value, total) if columns[path] is None else columns[path]
        for path, value in fields
    ]
    return total, map(build, map(iter, zip(*parts)))


def _is_column(value: object) -> bool:
    if type(value) is tuple:  # As `zip(*rows)` and torch's collator give.
        return bool(value) and all(isinstance(x, (*leaves.TEXT, *leaves.NUMBERS)) for x in value)
    return isinstance(value, list) or leaves.is_leaf(value)


def _column(value: Any, path: Path) -> Any:
    """None for a field that has no rows."""
    if leaves.is_joined(value):
        raise ValueError(
            f"{tree.describe(path)} was joined by Concat, so its rows are not examples. "
            "Put unbatch before it is collated, or use Pad."
        )
    if isinstance(value, Sequence):
        return None if isinstance(value, leaves.TEXT) else value
    if not (isinstance(value, np.ndarray) or lazy_jax.is_array(value) or pytorch.is_tensor(value)):
        if not hasattr(value, "__array__"):
            return None
        value = np.asarray(value)
    return value if value.ndim else None


def _common_length(lengths: dict[Path, int]) -> int:
    if not lengths:
        raise ValueError("unbatch has a batch with no list or array. Put it after batch().")
    (first, total), *others = lengths.items()
    for path, length in others:
        if length != total:
            raise ValueError(
                f"{tree.describe(path)} has {length} rows, but {tree.describe(first)} has {total}. "
                "Give every field one row per example, or take the others out before unbatch."
            )
    return total
