"""Looks into an object that has a `set_epoch` of its own."""

import contextlib
import inspect
import operator

_ATTRIBUTES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")


def takes_epoch(thing: object) -> bool:
    """Whether it has a `set_epoch` that needs nothing but the epoch."""
    method = getattr(thing, "set_epoch", None)
    if not callable(method):
        return False
    try:
        inspect.signature(method).bind(0)
    except TypeError:
        return False
    except ValueError:  # A compiled method may not say what it takes.
        pass
    return True


def shown_epoch(thing: object) -> int | None:
    for name in _ATTRIBUTES:
        with contextlib.suppress(AttributeError, TypeError):
            value = getattr(thing, name)
            return 0 if value is None else max(0, operator.index(value))
    return None
