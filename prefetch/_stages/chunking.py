"""Joins sequences end to end, and cuts rows of one length."""

from typing import Any

import numpy as np

from prefetch._batch.ragged import common_dtype
from prefetch._core.cursor import Cursor, Pairs
from prefetch._core.traits import Execution, resumable
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._stages.tokens import Example, ExampleChecker, Fill, cut, make_rows
from prefetch._stages.window import ReplayWindow


def chunk(upstream: Stage[Any], length: int, fill: Fill, drop_last: bool) -> Stage[Example]:
    counting = np.arange(length + 1, dtype=np.int32)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Example]:
        return rows(scope, ReplayWindow(scope, cursor))

    def rows(scope: Scope, window: ReplayWindow[Any]) -> Pairs[Example]:
        """A row takes all the pieces that are held, so only the rest of one example is left."""
        check = ExampleChecker("chunk", fill)
        start = window.stage_state or 0
        pieces: list[Example] = []
        sizes: list[int] = []
        room = length
        for segment in window.segments():
            for held in segment:
                example, size = check(held[2], held[0])
                if len(example) > 1:
                    _check_equal_lengths(example, held[0])
                if not size:
                    scope.meter.skips += 1
                while size - start >= room:
                    stop = start + room
                    pieces.append(cut(example, start, stop))
                    sizes.append(room)
                    after = window.cursor(held if stop < size else None, stop)
                    yield full_row(pieces, sizes), after
                    pieces = []
                    sizes = []
                    room = length
                    start = stop
                if start < size:
                    pieces.append(cut(example, start, size) if start else example)
                    sizes.append(size - start)
                    room -= size - start
                start = 0
            if pieces and not drop_last:
                (row,) = make_rows([pieces], length, fill)
                yield row, window.cursor(None, 0)
                pieces = []
                sizes = []
                room = length

    def full_row(pieces: list[Example], sizes: list[int]) -> Example:
        """What `make_rows` would give, at a fraction of its cost for one row."""
        segment_ids = counting[1 : len(sizes) + 1].repeat(sizes)
        positions_from_0 = counting.data  # A memoryview is far quicker to slice and join.
        runs = [positions_from_0[:size] for size in sizes]
        positions = np.frombuffer(bytearray().join(runs), np.int32)
        row: Example = {}
        for key in pieces[0]:
            arrays = [piece[key] for piece in pieces]
            if row:  # A later stage may change one field in place.
                segment_ids = segment_ids.copy()
                positions = positions.copy()
            row[key] = np.concatenate(arrays)
            if row[key].dtype.kind == "f":  # NumPy's answer to integers that no one type holds.
                common_dtype(f"Field {key!r}", arrays)
            row[f"{key}_segment_ids"] = segment_ids
            row[f"{key}_positions"] = positions
        return row

    return upstream.then(
        f"chunk({length})",
        run,
        order=resumable(f"chunk({length}, drop_last={drop_last})", replays=True),
        execution=Execution(runs_user_code=False),
        output=upstream.output.regrouped(),
    )


def _check_equal_lengths(example: Example, index: int) -> None:
    lengths = {key: len(array) for key, array in example.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The fields of example {index} have the lengths {lengths}, so they would not stay "
            "lined up across a cut. Give them one length, or use pack."
        )
