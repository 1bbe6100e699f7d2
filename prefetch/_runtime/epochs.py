"""Numbers the runs of a pipeline."""

import threading

from prefetch._runtime.stage import Cursor


class Position:
    """How far the caller has got in one run. It outlives the stream, and holds nothing else."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.ended = False

    def resume_at(self) -> Cursor:
        return (self.cursor[0] + 1,) if self.ended else self.cursor


class Epochs:
    """The epoch count of a root pipeline, shared by the chains made from it.

    A run starts after the last epoch that the run before it delivered from. What that run had
    only read ahead does not count, so timing cannot change the order.

    Attributes:
        strict: Whether a second run must have its epoch named.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self.strict = strict
        self._named: int | None = None
        self._last: Position | None = None
        self._lock = threading.Lock()

    def name_next(self, epoch: int) -> None:
        self._named = epoch

    def begin(self, cursor: Cursor | None) -> Position:
        with self._lock:
            if cursor is None and self._named is not None:
                cursor = (self._named,)
            if cursor is None and self._last and self.strict:
                raise ValueError(
                    "With several hosts, each shuffled run after the first must name its epoch: "
                    "one extra run on one host would silently give it another order. Call "
                    "set_epoch(n) or iterate(epoch=n), or use repeat()."
                )
            position = Position(cursor or (self._last.cursor[0] + 1 if self._last else 0,))
            self._named, self._last = None, position
            return position
