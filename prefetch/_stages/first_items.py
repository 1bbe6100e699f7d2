"""A fingerprint of the first items of a source's pass, which a resume compares."""

from prefetch._runtime.scope import Scope
from prefetch._state.cursor import Cursor, epoch_of, pop_mark
from prefetch._state.fingerprint import fingerprint
from prefetch._state.history import Mark

ITEMS_FINGERPRINTED = 8


class FirstItems:
    """One for each pass.

    Attributes:
        cursor: The pass's cursor, less the mark that this has taken from it.
        marks: What to put in the cursor of each item.
    """

    def __init__(self, scope: Scope, cursor: Cursor) -> None:
        self._scope = scope
        self._history = scope.history()
        self.cursor, self._saved = pop_mark(cursor, self._history)
        self.marks: tuple[Mark, ...] = ()
        self._epoch = epoch_of(cursor)
        reached = self._history.reached
        self._expected = reached if reached and reached.epoch == self._epoch else self._saved

    def go_on_from_saved(self) -> None:
        """For a pass that does not read its first items again."""
        self.marks = () if self._saved is None else (self._saved,)

    def add(self, item: object) -> None:
        count = 1
        checksum = 0
        if self.marks:
            count += self.marks[0].steps
            checksum = self.marks[0].check
        mark = Mark(self._history, self._epoch, count, fingerprint(item, checksum))
        self.marks = (mark,)
        expected = self._expected
        if expected and expected.steps == count and expected.check != mark.check:
            warn_of_other_items(self._scope)


def warn_of_other_items(scope: Scope) -> None:
    scope.run.warn_once(
        "replay",
        f"The replay of {scope.meter.name} differs: its first items are not those that it gave "
        "before the state was saved, so items may be lost or repeated. Make the source "
        "deterministic, or let it depend on the epoch with Pipeline.per_epoch.",
    )
