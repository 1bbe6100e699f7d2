"""Adds to the user's exceptions, without changing their type."""

import contextlib


def add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        with contextlib.suppress(AttributeError):  # A frozen dataclass, say.
            error.add_note(note)
