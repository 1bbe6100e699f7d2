"""Joins sequences end to end, and cuts rows of one length."""

import collections
from typing import Any

import numpy as np

from prefetch._batch import marks
from prefetch._batch.ragged import common_dtype
from prefetch._runtime.stage import Stage
from prefetch._stages.holding import ReplayWindow, replaying
from prefetch._stages.tokens import Example, ExampleChecker, TokenFill, make_rows
from prefetch._state.cursor import Pairs
from prefetch._types import Array


def chunk(upstream: Stage[Any], length: int, fill: TokenFill, drop_last: bool) -> Stage[Example]:
    def rows(window: ReplayWindow[Any]) -> Pairs[Example]:
        """After a row, at most the rest of one example is held, so the state is its offset."""
        check = ExampleChecker("chunk", fill)
        start = window.stage_state or 0
        row = _OpenRow(length)
        for segment in window.segments():
            for held in segment:
                index, _, given = held
                example, size = check(given, index)
                if len(example) > 1:
                    _check_equal_lengths(example, index)
                if not size:
                    window.scope.meter.skips += 1
                while start < size:
                    start = row.add(example, start, size)
                    if not row.room:
                        yield row.take_full(), window.cursor(held if start < size else None, start)
                start = 0
            if row.room < length and not drop_last:
                yield row.take_padded(fill), window.cursor(None, 0)

    description = f"chunk({length}, drop_last={drop_last})"
    return replaying(upstream, f"chunk({length})", rows, description, upstream.output.regrouped())


class _OpenRow:
    """The pieces of examples that the next row will be made of."""

    def __init__(self, length: int) -> None:
        self.room = length
        self._length = length
        self._counting = np.arange(length + 1, dtype=np.int32)
        self._positions = self._counting.data  # A memoryview is far quicker to slice and join.
        self._pieces: collections.defaultdict[Any, list[Array]] = collections.defaultdict(list)
        self._sizes: list[int] = []

    def add(self, example: Example, start: int, size: int) -> int:
        """Takes as much as fits from `start` on, and returns where that ends."""
        stop = min(size, start + self.room)
        is_whole = stop - start == size
        for key, array in example.items():
            self._pieces[key].append(array if is_whole else array[start:stop])
        self._sizes.append(stop - start)
        self.room -= stop - start
        return stop

    def take_full(self) -> Example:
        """What `make_rows` would give, at a fraction of its cost for one row."""
        sizes = self._sizes
        segment_ids = self._counting[1 : len(sizes) + 1].repeat(sizes)
        runs = [self._positions[:size] for size in sizes]
        positions = np.frombuffer(bytearray().join(runs), np.int32)
        row: Example = {}
        for key, arrays in self._pieces.items():
            if row:  # A later stage may change one field in place.
                segment_ids = segment_ids.copy()
                positions = positions.copy()
            tokens = np.concatenate(arrays)
            if tokens.dtype.kind == "f":  # NumPy promotes int64 with uint64 to float.
                common_dtype(f"Field {key!r}", arrays)
            row[key] = tokens
            row[f"{key}_segment_ids"] = marks.put(segment_ids, marks.ZERO_ON_PADDING)
            row[f"{key}_positions"] = positions
        self._clear()
        return row

    def take_padded(self, fill: TokenFill) -> Example:
        examples = [dict(zip(self._pieces, arrays)) for arrays in zip(*self._pieces.values())]
        (row,) = make_rows([examples], self._length, fill)
        self._clear()
        return row

    def _clear(self) -> None:
        self.room = self._length
        self._pieces.clear()
        self._sizes.clear()


def _check_equal_lengths(example: Example, index: int) -> None:
    lengths = {key: len(array) for key, array in example.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The fields of example {index} have the lengths {lengths}, so they would not stay "
            "lined up across a cut. Give them one length, or use pack."
        )
