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


def appearance(thing: object, closely: bool, levels: int = 3) -> object:
    """What may change when its `set_epoch` is called: its integers, or `closely` everything."""
    own = shown_epoch(thing)
    if own is not None:
        return own
    seen = {}
    for name, value in getattr(thing, "__dict__", {}).copy().items():
        if levels and hasattr(type(value), "set_epoch"):  # A wrapper passes the call on.
            seen[name] = appearance(value, closely, levels - 1)
        elif closely or type(value) is int:
            seen[name] = _glance(value)
    return seen


def shown_epoch(thing: object) -> int | None:
    for name in _ATTRIBUTES:
        with contextlib.suppress(AttributeError, TypeError):
            value = getattr(thing, name)
            return 0 if value is None else max(0, operator.index(value))
    return None


def _glance(value: object) -> object:
    if type(value) in (int, float, str):
        return value
    if type(value) is random.Random:
        return hash(value.getstate())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    return id(value)
