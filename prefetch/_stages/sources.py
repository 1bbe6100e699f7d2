"""The first stage of a pipeline: a factory or an iterable."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from prefetch._interpreter import is_shared
from prefetch._runtime import sharing
from prefetch._runtime.reader import Reader
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs, Stage, name_of, pop

_INDEXED = (list, tuple, range, np.ndarray)
_OWN_EPOCHS = (
    "its factory returns a pipeline that counts epochs of its own. Pass the pipeline itself, "
    "not a function that returns it"
)


def source(given: Any) -> Stage:
    origin = Origin(given)

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        (epoch,), done = pop(cursor, 0)
        cursors = zip(itertools.repeat(epoch), itertools.count(done + 1))
        with origin.one_pass(scope):
            # A zip does not pass `close` on to a generator, which the caller may still hold.
            yield from zip(origin.open(scope, done), cursors)

    def order() -> str:
        return "source" if (n := origin.length()) is None else f"source(length={n})"

    name = f"source({name_of(given)})"
    return Stage(name, run, (), origin.length, order, unresumable=origin.unresumable)


class Origin:
    """Opens a factory or an iterable for each pass, and refuses a second pass over an iterator."""

    def __init__(self, given: Any) -> None:
        if not (callable(given) or isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise TypeError(
                f"A source must be an iterable, or a function that returns one, not "
                f"{type(given).__name__}."
            )
        self.unresumable = _why_unresumable(given)
        self._once = isinstance(given, Iterator) and not (callable(given) or is_from_torch(given))
        # An iterator is handed to its one pass, so that the recipe does not keep it alive.
        self._given = [given]
        self._previous: Callable[[], Any] = lambda: None

    def length(self) -> int | None:
        if not self._once and not callable(self._given[0]):
            with contextlib.suppress(Exception):  # Each library has its own way to say "unknown".
                return len(self._given[0])
        return None

    def one_pass(self, scope: Scope) -> contextlib.AbstractContextManager[None]:
        if self._once or type(self._given[0]) in _INDEXED:
            return contextlib.nullcontext()
        return sharing.one_pass(scope, getattr(self._given[0], "__self__", self._given[0]))

    def open(self, scope: Scope, skip: int = 0) -> Iterator[Any]:
        """A new pass, from item `skip` on."""
        try:
            given = self._given.pop() if self._once else self._given[0]
        except IndexError:
            raise _second_pass() from None
        made = given() if callable(given) else given
        if skip and type(made) in _INDEXED and skip <= len(made):
            return map(made.__getitem__, range(skip, len(made)))
        box, rewinds = [iter(made)], is_from_torch(made)
        del given, made
        shared = is_shared(box)
        if shared and not self._once and not rewinds:
            self._remember(box[0])
        if isinstance(box[0], Reader) and box[0]._position.cursor != (0,):
            scope.notes["unresumable"] = _OWN_EPOCHS
            if skip:
                raise ValueError(f"This stream cannot be resumed: {_OWN_EPOCHS}.")
        borrowed = shared or self._once or isinstance(box[0], Reader)
        iterator: Iterator[Any] = sharing.borrow(scope, box) if borrowed else box[0]
        for done in range(skip):
            scope.check()
            if next(iterator, box) is box:
                raise ValueError(
                    f"The state is {skip} items into the source, which now ends after {done}. "
                    "Resume on the data that the state was saved with."
                )
        return iterator

    def _remember(self, iterator: Iterator[Any]) -> None:
        if iterator is self._previous():
            raise _second_pass()
        try:
            self._previous = weakref.ref(iterator)
        except TypeError:  # As for `iter([])`. Someone else holds it anyway.
            self._previous = lambda: iterator


def is_from_torch(thing: Any) -> bool:
    """Whether its class comes from torch, whose iterables may rewind and return one iterator."""
    return any(kind.__module__.startswith("torch.") for kind in type(thing).__mro__)


def _why_unresumable(given: Any) -> str:
    if callable(given):
        return ""
    if isinstance(given, Iterator):
        return (
            "its source is a one-shot iterator, which cannot be read again from its start. "
            "Build it in a factory: Pipeline(lambda: ...)"
        )
    if isinstance(given, set | frozenset):
        return "its source is a set, whose order differs between processes. Sort it"
    while is_from_torch(given):
        if hasattr(given, "generator") and not hasattr(given, "sampler"):
            return (
                f"torch's {type(given).__name__} draws from a generator that a state cannot hold. "
                "Use prefetch.DataLoader with shuffle=True, or a sampler with a fixed order"
            )
        inner = getattr(given, "batch_sampler", None)
        given = getattr(given, "sampler", None) if inner is None else inner
    return ""


def _second_pass() -> RuntimeError:
    return RuntimeError(
        "This pipeline has already made a pass over its source, a one-shot iterator. Build a "
        "fresh one in a factory, as in Pipeline(lambda: my_generator())."
    )
