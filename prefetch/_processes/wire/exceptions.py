"""Pickles an exception whole, whatever its constructor takes, with a worker's traceback."""

import os
import traceback
from collections.abc import Callable
from typing import Any


def reduce(
    error: BaseException, survives: Callable[[object], bool], in_worker: bool
) -> tuple[Any, ...]:
    """For `reducer_override`. A value in it that does not survive pickling becomes its repr."""
    kind = type(error)
    notes = list(getattr(error, "__notes__", ()))
    if in_worker and error.__traceback__ is not None:  # Without one, it is only passing through.
        notes.append(_traceback_note(error))
    base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    if not survives(kind):
        return _rebuild, (base, base, (f"{kind.__qualname__}: {error}",), {}, notes)
    # Plain pickle calls `kind(*args)`, which fails, or garbles the message, for any class
    # whose constructor takes other arguments than it passes up.
    _, arguments, *state = base.__reduce__(error)
    attributes = dict(*state)
    slots = object.__getstate__(error)
    if isinstance(slots, tuple):
        attributes.update(slots[1])

    def sendable(value: object) -> object:
        return value if survives(value) else repr(value)

    arguments = tuple(map(sendable, arguments))
    attributes = {name: sendable(value) for name, value in attributes.items()}
    return _rebuild, (kind, base, arguments, attributes, notes)


def _traceback_note(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.__notes__ = None
    return f"In worker process {os.getpid()}:\n{''.join(summary.format()).rstrip()}"


def _rebuild(
    kind: Any, base: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], notes: list[str]
) -> Any:
    try:
        error = base.__new__(kind, *arguments)
    except TypeError:  # A class written in C has its own `__new__`.
        error = kind.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    if notes:
        attributes["__notes__"] = notes
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)  # The class may be a frozen dataclass.
    return error
