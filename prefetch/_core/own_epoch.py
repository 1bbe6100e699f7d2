"""Reads the epoch that an object with a `set_epoch` of its own is in."""

import contextlib
import operator

_ATTRIBUTES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")


def shown_epoch(thing: object) -> int | None:
    for name in _ATTRIBUTES:
        with contextlib.suppress(AttributeError, TypeError):
            value = getattr(thing, name)
            return 0 if value is None else max(0, operator.index(value))
    return None
