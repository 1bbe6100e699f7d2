"""Lets streams take turns on an iterator that the caller holds.

Dropping a stream does not wait for its thread, which may still be inside the generator when a
new stream starts to read it.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

from prefetch._runtime import threads
from prefetch._runtime.scope import Scope

_END = object()

# Keyed by process too, since a lock may be held at the moment of a fork.
_turns: weakref.WeakValueDictionary[tuple[object, int], Any] = weakref.WeakValueDictionary()
_guards: dict[object, threading.Lock] = {}


def in_turn(scope: Scope, iterator: Iterator[Any]) -> Iterator[Any]:
    with _guards.setdefault(threads.process, threading.Lock()):
        turn = _turns.setdefault((threads.process, id(iterator)), threading.Lock())
    while True:
        with turn:
            scope.check()
            item = next(iterator, _END)
        if item is _END:
            return
        yield item
