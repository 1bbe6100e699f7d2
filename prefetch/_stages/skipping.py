"""`max_errors`: which errors a stage skips, now and when it is read again."""

from typing import NamedTuple

from absl import logging

from prefetch._errors import ResumeError, add_note
from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Cursor


class BadRecord(NamedTuple):
    """What a file's reader yields in place of a record that it cannot parse, and then goes on."""

    error: Exception


class ErrorBudget:
    """Counts a stage's errors against `max_errors`, for one epoch.

    Attributes:
        cursor: The stage's cursor, without the mark of `log`.
        log: The steps that were skipped.
    """

    def __init__(self, scope: Scope, cursor: Cursor, max_errors: int, topic: str = "") -> None:
        self.cursor, self.log = scope.log(cursor, topic)
        # A stage that has never been allowed to skip has nothing to remember.
        self.log.kept &= max_errors > 0 or self.log.history.reached is not None
        self._meter = scope.meter
        self._is_before_split = scope.place.before_split and scope.context.rules >= 3
        self._most = max_errors
        self._used = 0

    def spend(self, error: BaseException, step: int) -> None:
        """Logs a skip at `step`, or raises `error`."""
        name = self._meter.name
        if not isinstance(error, Exception) or isinstance(error, ResumeError):
            raise error
        if step < self.log.replay_until:
            add_note(
                error,
                f"{name} read this item without an error before the state was saved. A later stage "
                "is reading it again, and a new skip would lose others. Mend the item and resume "
                "again, or start afresh with iterate(epoch=n).",
            )
            raise error
        if self._is_before_split and self._used < self._most:
            add_note(
                error,
                f"{name} cannot skip this error: a later for_host counts its items, so this "
                "host's share would overlap the others'. Put for_host before this stage.",
            )
            raise error
        self._count(error)
        self.log.note(step)

    def spend_on_record(self, record: BadRecord, step: int) -> None:
        """A record is bad on every host and in every replay, so this skip needs no history."""
        if step >= self.log.replay_until:
            self._count(record.error)

    def _count(self, error: Exception) -> None:
        name = self._meter.name
        if self._used == self._most:
            if self._used:
                add_note(error, f"{name} has already skipped max_errors={self._most}.")
            raise error
        self._used += 1
        self._meter.skips += 1
        what = " ".join([repr(error), *getattr(error, "__notes__", ())])
        logging.warning(
            "prefetch: %s skipped %d of at most %d: %s", name, self._used, self._most, what
        )
        error.__traceback__ = None  # Its frames are in a cycle with it, and hold the items.
