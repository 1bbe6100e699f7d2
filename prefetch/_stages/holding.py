"""Lets a stage that holds items, such as `shuffle`, resume by reading those items again."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from prefetch._batch.ownership import snapshots
from prefetch._errors import ResumeError
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, Output, resumable
from prefetch._state.cursor import Cursor, Frontier, Pairs, digest, epoch_of, pop

T = TypeVar("T")
U = TypeVar("U")

OF_SEQUENCES = {type(iter(each)) for each in ([0], (0,), range(0))}
# An item's index, the cursor before it, and the item.
Held = tuple[int, Cursor, T]


class ReplayWindow(Generic[T]):
    """The input of a stage that holds items.

    A state holds no data: only the cursor before the oldest item held, the number of items read,
    and a little stage state. On resume, the input is read again from that oldest item.

    Attributes:
        epoch: The epoch in which the stage started.
        read: How many items have been read, which is the index of the next.
        read_at_save: How many had been read when the state was saved.
        stage_state: What the stage gave to `cursor` then, or None if it held nothing.
        saved_stage_state: The same, whatever it held.
        pairs: The input. A stage may wrap it before the first item is read.
    """

    def __init__(self, scope: Scope, cursor: Cursor) -> None:
        cursor, self._log = scope.log(cursor)
        _, entry = pop(cursor, (epoch_of(cursor), cursor, 0, 0, None, False, None))
        epoch, anchor, oldest, read_at_save, stage_state, ended, frontier = entry
        self.epoch: int = epoch
        self.read: int = oldest
        self.read_at_save: int = read_at_save
        self.stage_state: Any = stage_state if oldest < read_at_save else None
        self.saved_stage_state: Any = stage_state
        self.scope = scope
        self._latest: Cursor = anchor
        self._frontier = Frontier(anchor)
        self._marked_at = -1
        self._marks: Cursor = ()
        self._ended = False
        self._ended_at_save: bool = ended
        self._exhausted = False
        self._saved_frontier = frontier
        self._earlier_ends = self._log.recalled | ({read_at_save} if ended else set())
        self.pairs: Pairs[Any] = scope.open(anchor)

    def segments(self) -> Iterator[Iterator[Held[T]]]:
        """Yields the input in segments. After each, the stage must hand out all that it holds.

        There are several only if the input has grown since the state was saved, as when `repeat`
        has a higher count. A stage that was draining then finishes before it reads new items.
        """
        while not self._exhausted:
            self._ended = False
            yield self._segment()

    def cursor(self, oldest: Held[Any] | None, stage_state: object) -> Cursor:
        """The position of an output, after which the stage holds no item older than `oldest`."""
        latest = self._latest
        if self._frontier.cursor is not latest:
            self._frontier = Frontier(latest)
        index, anchor, _ = oldest or (self.read, latest, None)
        entry = (self.epoch, anchor, index, self.read, stage_state, self._ended, self._frontier)
        # The end counts as a step, so that a state has it only once an output has followed it.
        steps = self.read + self._ended
        if steps != self._marked_at:  # Many outputs may share one step, and a new mark is slow.
            self._marked_at, self._marks = steps, self._log.marked((), steps)
        return (latest[0], entry, *self._marks)

    def _segment(self) -> Iterator[Held[T]]:
        for item, cursor in self.pairs:
            held = self.read, self._latest, item
            self._latest = cursor
            self.read += 1
            if self.read == self.read_at_save:
                self._check_replay()
                self._ended = self._ended_at_save
            yield held
            if self.read in self._earlier_ends:
                break
        else:
            self._exhausted = True
        if self.read < self.read_at_save:
            raise ResumeError(
                f"The state is {self.read_at_save} items into data that now ends after "
                f"{self.read}. Resume on the data that the state was saved with."
            )
        self._ended = True
        self._log.note(self.read)

    def _check_replay(self) -> None:
        frontier = self._saved_frontier
        expected = digest(frontier.cursor) if isinstance(frontier, Frontier) else frontier.digest
        if expected is not None and digest(self._latest) != expected:
            self.scope.context.resume_differs(
                f"{self.scope.meter.name} has read again the items that it held, and they are "
                "others. Make every filter and source before it deterministic, and leave them "
                "unchanged until the epoch ends"
            )


def replaying(
    upstream: Stage[T],
    name: str,
    outputs: Callable[[ReplayWindow[T]], Pairs[U]],
    description: str,
    output: Output,
    holds: bool = True,
    **order_traits: Any,
) -> Stage[U]:
    """A stage that reads its input through a `ReplayWindow`."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[U]:
        return outputs(ReplayWindow(scope, cursor))

    order = resumable(description, replays=True, **order_traits)
    return upstream.then(name, run, order=order, execution=Execution(holds=holds), output=output)


def unread_items(upstream: Stage[Any], cursor: Cursor) -> float | None:
    """How many items of its input a window has yet to read for the first time."""
    _, (_, anchor, oldest, read, *_) = pop(cursor, (0, cursor, 0, 0))
    return upstream.items_left(anchor, lambda left: left - (read - oldest))


def owned(scope: Scope, items: Iterator[T]) -> Iterator[T]:
    """What the user's iterator gives, as snapshots if a later stage holds it."""
    if not scope.place.held or type(items) in OF_SEQUENCES:
        return items
    scope.memory.expect_ahead(scope.place.read_ahead)
    return snapshots(items, scope.memory)
