"""`unbatch`: each row of each batch, as an example."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from prefetch._batch import leaves, marks, tree
from prefetch._batch.host_fields import is_list_of_fields
from prefetch._interop import lazy_jax, pytorch
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Lists
from prefetch._stages.holding import ReplayWindow, replaying
from prefetch._state.cursor import Pairs
from prefetch._types import Batch, Path


def unbatch(upstream: Stage[Batch]) -> Stage[Any]:
    def examples(window: ReplayWindow[Batch]) -> Pairs[Any]:
        given = window.stage_state or 0
        for segment in window.segments():
            for held in segment:
                total, rows = _rows_of(held[2], upstream.output.lists)
                for count, row in enumerate(itertools.islice(rows, given, None), given + 1):
                    yield row, window.cursor(held if count < total else None, count)
                given = 0

    axis = max(0, upstream.output.batch_axis - 1)
    output = dataclasses.replace(upstream.output.regrouped(), batch_axis=axis, lists="rows")
    return replaying(upstream, "unbatch", examples, "unbatch", output, holds=False)


def _rows_of(batch: Batch, lists: Lists) -> tuple[int, Iterator[Any]]:
    fields: list[tuple[Path, Any]] = []
    build = tree.flatten(batch, partial(_is_column, lists), fields, for_jax=True)
    columns = {path: _column(value, path) for path, value in fields}
    total = _common_length({path: len(each) for path, each in columns.items() if each is not None})
    parts: list[Iterable[Any]] = [
        itertools.repeat(value, total) if columns[path] is None else columns[path]
        for path, value in fields
    ]
    return total, map(build, map(iter, zip(*parts)))


def _is_column(lists: Lists, value: object) -> bool:
    if type(value) is tuple:  # As `zip(*rows)` and torch's collator give.
        return bool(value) and all(isinstance(x, (*leaves.TEXT, *leaves.NUMBERS)) for x in value)
    if type(value) is not list:
        return isinstance(value, list) or leaves.is_leaf(value)
    if lists == "fields":  # torch leaves only strings in a list of rows.
        return all(isinstance(x, leaves.TEXT) for x in value)
    if is_list_of_fields(value):
        return False
    if lists == "either" and any(getattr(x, "shape", ()) for x in value):
        raise ValueError(
            "unbatch cannot tell whether a list of arrays holds fields or examples, since your "
            "code has made it from a torch loader's data. Make the fields a tuple, as with "
            ".map(tuple).unbatch(). For a list of examples, use .flat_map(list)."
        )
    return True


def _column(value: Any, path: Path) -> Any:
    """None for a field that has no rows."""
    mark = marks.of(value)
    if leaves.is_joined(value) or mark.is_joined:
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
    if not value.ndim:
        return None
    if mark.lists:
        mark = mark._replace(lists=mark.lists[1:])
    if mark == marks.UNMARKED:
        return value
    # With `...`, a row is an array even if it has no axes. A NumPy scalar cannot have a mark.
    return [marks.put(value[i, ...], mark) for i in range(len(value))]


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
