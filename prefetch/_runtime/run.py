"""What all the stages of one stream share."""

import warnings

from prefetch._runtime.threads import ThreadGroup
from prefetch._state.history import History


class Run:
    """One run of a pipeline. It does not refer to the stages, the source or the stream.

    Attributes:
        threads: Every thread that it has started.
        epoch_named: Whether the program has picked an epoch or gone through several, up to now.
        from_format_1: Whether it goes on from a state of format 1. Then it keeps that release's
            ways where today's would give other items.
        shifts: For inputs of a mix that are in an epoch of their own, how far ahead they are.
        histories: Those of its stages, and any others that were in that state.
        obstacle: A reason, found while running, why no position in it can be restored.
        hint: A note for an error that comes before the first item.
    """

    def __init__(self) -> None:
        self.threads = ThreadGroup()
        self.epoch_named = False
        self.from_format_1 = False
        self.shifts: dict[str, int] = {}
        self.histories: dict[str, History] = {}
        self.obstacle = ""
        self.hint = ""
        self._warnings: dict[str, object] = {}

    def history(self, name: str) -> History:
        return self.histories.setdefault(name, History(name))

    def warn_once(self, topic: str, message: str) -> None:
        claim = object()
        if self._warnings.setdefault(topic, claim) is claim:  # Atomic, so one thread wins.
            warnings.warn(message, RuntimeWarning, stacklevel=2)
