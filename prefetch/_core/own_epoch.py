"""Looks into an object that has a `set_epoch` of its own."""

import contextlib
import inspect
import operator
import random

import numpy as np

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


def appearance(thing: object, levels: int = 3) -> object:
    """What would change if its `set_epoch` were called with another epoch."""
    own = shown_epoch(thing)
    if own is not None:
        return own
    attributes = getattr(thing, "__dict__", {}).copy()
    return {name: _glance(value, levels) for name, value in attributes.items()}


def shown_epoch(thing: object) -> int | None:
    for name in _ATTRIBUTES:
        with contextlib.suppress(AttributeError, TypeError):
            value = getattr(thing, name)
            return 0 if value is None else max(0, operator.index(value))
    return None


def _glance(value: object, levels: int) -> object:
    if type(value) in (int, float, str):
        return value
    if type(value) is random.Random:
        return hash(value.getstate())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if levels and hasattr(type(value), "set_epoch"):  # A wrapper passes the call on.
        return appearance(value, levels - 1)
    return id(value)
