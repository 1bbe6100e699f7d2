"""Tells the user of faults: in notes, which keep an exception's type, and in the log."""

import contextlib
import reprlib

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200
_SHORT.maxdict = 8
_SHORT.maxlevel = 3
# Not the default for bytes, which would make the repr of a whole file first.
vars(_SHORT)["repr_bytes"] = lambda data, _: repr(data[:16]) + "..." * (len(data) > 16)
short_repr = _SHORT.repr


class ResumeError(ValueError):
    """A resume cannot give the rest of the saved stream. `max_errors` never skips this."""


class NamingErrors:
    """Applies `note_stage` to what is raised within it."""

    def __init__(self, name: str | None) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            note_stage(error, self._name)


def note_stage(error: BaseException, name: str | None) -> None:
    """Says which stage raised `error`, if the user has named that stage."""
    if name and isinstance(error, Exception):
        add_note(error, f"Raised in {name}.")


def add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        with contextlib.suppress(AttributeError):  # A frozen dataclass, say.
            error.add_note(note)
