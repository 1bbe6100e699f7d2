"""What a stage must remember, so that it does the same when a later stage reads it again.

A stage such as `shuffle` saves no data: on resume it reads its held items a second time. Whatever
happened by chance the first time (a skipped error, the end of the input) and whatever has been
changed since (weights, a batch size) must then happen as it did. The stage notes it in a `History`,
and puts a `Mark` in each cursor to say how far it had got.
"""

import array
import itertools
import math
from typing import Any, NamedTuple

# The epoch in which a stage was opened, and how many steps it has made since.
Step = tuple[int, int]

# The latest events that are kept for sure. It bounds an endless stream's history to 32 MB.
MOST_EVENTS = 1_000_000


class Span(NamedTuple):
    """A setting that held for the steps before `until`."""

    until: Step
    setting: Any


class History:
    """The past of one stage, over all the epochs of one stream.

    Attributes:
        name: Says which stage it belongs to, in a saved state.
        setting: What the stage is set to now.
        earlier: What it was set to before the state was saved, the oldest first.
        recalled: The steps at which something happened before the state was saved.
        reached: The furthest mark in the saved state, if it has one.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.setting: Any = None
        self.earlier: list[Span] = []
        self.recalled: frozenset[Step] = frozenset()
        self.reached: Mark | None = None
        self._events = array.array("q")  # Epochs and steps, in turn.
        self._forgotten: Step = (-1, 0)

    def note(self, step: Step) -> None:
        self._events.extend(array.array("q", step))
        if len(self._events) >= 4 * MOST_EVENTS:
            half = 2 * MOST_EVENTS
            self._forgotten = (self._events[half - 2], self._events[half - 1])
            del self._events[:half]

    def events_between(self, first: Step, last: Step) -> list[Step]:
        noted = iter(self._events[:])
        if self._forgotten >= first:
            raise ValueError(
                f"This stream cannot be resumed: over {MOST_EVENTS:,} errors were skipped since "
                "the oldest item that a later stage holds. Drop those items with filter instead."
            )
        events = itertools.chain(self.recalled, zip(noted, noted))
        return sorted({step for step in events if first <= step < last})

    def spans_after(self, first: Step) -> list[Span]:
        """The earlier settings that a replay from `first` needs."""
        spans: list[Span] = []
        following = self.setting
        for span in reversed(self.earlier):
            if span.until > first and span.setting != following:
                spans.insert(0, span)
                following = span.setting
        return spans


class Mark(NamedTuple):
    """How far a stage had got. It is optional: a cursor without it still resumes."""

    history: History
    epoch: int
    steps: int
    check: Any = None

    @property
    def step(self) -> Step:
        return self.epoch, self.steps


class EpochLog:
    """A history, as its stage sees it in one epoch. Steps are plain numbers here.

    Attributes:
        kept: Whether a later stage may read this one again. If not, nothing is noted.
        first: The step that the stage starts from.
        check: What the stage had put in its mark at that step.
        recalled: The steps at which something happened before the state was saved.
        replay_until: The steps below this one had been made when the state was saved.
    """

    def __init__(self, history: History, epoch: int, mark: Mark | None, kept: bool) -> None:
        if mark is None:
            mark = Mark(history, epoch, 0)
        self.history = history
        self.kept = kept
        self.epoch = mark.epoch
        self.first = mark.steps
        self.check = mark.check
        self.recalled = frozenset(step for at, step in history.recalled if at == self.epoch)
        self.replay_until = 0.0
        if history.reached is not None:
            self.replay_until = self._in_this_epoch(history.reached.step)

    def note(self, step: int) -> None:
        if self.kept:
            self.history.note((self.epoch, step))

    def setting_at(self, step: int) -> tuple[Any, float]:
        """The setting for `step`, and the step at which it ends."""
        for span in self.history.earlier:
            if (self.epoch, step) < span.until:
                return span.setting, self._in_this_epoch(span.until)
        return self.history.setting, math.inf

    def marked(self, cursor: tuple[Any, ...], steps: int, check: Any = None) -> tuple[Any, ...]:
        if not self.kept:
            return cursor
        return (*cursor, Mark(self.history, self.epoch, steps, check))

    def _in_this_epoch(self, step: Step) -> float:
        epoch, steps = step
        if epoch == self.epoch:
            return steps
        return math.inf if epoch > self.epoch else 0
