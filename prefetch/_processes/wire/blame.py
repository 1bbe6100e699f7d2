"""Finds what it is in a value that pickle cannot send."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

from prefetch._processes.wire import views
from prefetch._processes.wire.pickling import Packer, Packet
from prefetch._workers.tasks import Unsendable

_MOST_DEPTH = 30
_MOST_CHILDREN = 10_000


def pack(packer: Packer, value: object, name: str) -> Packet:
    try:
        return packer.pack(value)
    except Exception as error:
        raise unsendable(value, name, error) from error


def unsendable(value: object, name: str, error: Exception) -> Unsendable:
    name, culprit = _find(value, name, error)
    advice = (
        "Make it in the worker, on first use or in worker_init_fn, and leave it out of "
        "__getstate__. Or pass processes=False."
    )
    if views.is_from_multiprocessing(culprit):
        advice = (
            "Only a process that multiprocessing has started can share it. Use the Value, Array, "
            "Lock or Queue of a multiprocessing.Manager(), which work here, or send_to_worker."
        )
    kind = type(culprit).__qualname__
    return Unsendable(f"{name}, a {kind}, cannot be sent between processes ({error}).", advice)


def _find(value: object, name: str, error: Exception) -> tuple[str, object]:
    """The part of `value` that cannot be sent, after its name."""
    value, name = getattr(error, "in_global", None) or (value, name)
    seen = {id(value): value}
    room = views.room_for_a_copy() if isinstance(error, views.Unfaithful) else None
    is_users = not _is_ours(value)
    for _ in range(_MOST_DEPTH):
        found = _unsendable_child(value, name, seen, room)
        if found is None:
            break
        name, value = found
        # The insides of a stream, say, or of a shared counter would mean nothing to the user.
        if (is_users and _is_ours(value)) or views.is_from_multiprocessing(value):
            break
        is_users = is_users or not _is_ours(value)
    return name, value


def _unsendable_child(
    value: object, name: str, seen: dict[int, object], room: float | None
) -> tuple[str, Any] | None:
    with contextlib.suppress(Exception):
        for child_name, child in itertools.islice(_children(value, name), _MOST_CHILDREN):
            if id(child) not in seen and not _can_send(child, seen, room):
                seen[id(child)] = child
                return child_name, child
    return None


def _can_send(value: object, holders: dict[int, object], room: float | None) -> bool:
    """A reference back to one of its holders is not what is wrong with it."""

    class Trial(views.ViewPacker):
        def persistent_id(self, part: object) -> int | None:
            return 0 if id(part) in holders else None

    try:
        Trial(room=room).pack(value)
    except Exception:
        return False
    return True


def _children(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", child) for key, child in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{i}]", child) for i, child in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield f"{name}.__self__", value.__self__
        yield name, value.__func__
    elif isinstance(value, functools.partial):
        yield from ((f"{name}.{key}", getattr(value, key)) for key in ("func", "args", "keywords"))
    elif isinstance(value, types.FunctionType):
        variables = inspect.getclosurevars(value)
        for key, child in {**variables.nonlocals, **variables.globals}.items():
            yield f"`{key}` (used by {value.__qualname__})", child
        yield f"{name}.__defaults__", value.__defaults__
    elif isinstance(value, type):
        yield from ((f"{value.__name__}.{key}", child) for key, child in vars(value).items())
        yield from ((base.__name__, base) for base in value.__bases__)
    else:
        yield from _attributes(value, name)
        yield name, type(value)


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("prefetch.")


def _attributes(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    state = value.__getstate__()
    # The library's own objects only hold the user's, under the names of the arguments.
    prefix = "" if _is_ours(value) else f"{name}."
    for attributes in state if isinstance(state, tuple) else [state]:
        if isinstance(attributes, dict):
            yield from ((f"{prefix}{key}", child) for key, child in attributes.items())
