"""Checks of arguments, so that a bad one fails at the call."""

import numbers
from collections.abc import Iterable
from typing import Any

MAX_WORKERS = 1024


def integer(name: str, value: object, least: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def optional_integer(name: str, value: object, least: int = 0) -> int | None:
    return None if value is None else integer(name, value, least)


def optional_text(name: str, value: object) -> None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string, not {value!r}.")


def optional_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | None):
        raise TypeError(f"{name} must be True, False or None, not {value!r}.")


def one_of(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def integers(name: str, values: Any, least: int | None = 1) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    values = tuple(values) if isinstance(values, Iterable) else (values,)
    if not values:
        raise ValueError(f"{name} must hold at least one integer.")
    return tuple(integer(name, value, least) for value in values)


def seed(value: object) -> int:
    return integer("seed", value, least=None)


def workers(name: str, value: object) -> int:
    if (count := integer(name, value)) > MAX_WORKERS:
        raise ValueError(f"{name} must be at most {MAX_WORKERS}, not {count}: each is a thread.")
    return count


def function(name: str, value: object, *, optional: bool = False) -> None:
    if not callable(value) and not (optional and value is None):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}.")


def timeout(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"timeout must be above 0, not {value}. None waits without limit.")
    return min(float(value), 1e9)  # Locks refuse an infinite wait.
