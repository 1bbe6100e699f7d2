"""Opens what the user gave as a source, once for each pass."""

import contextlib
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any

from absl import logging

from prefetch._interop import pytorch
from prefetch._interop.iterating import IN_MEMORY, is_indexed, iterate
from prefetch._interpreter import is_shared
from prefetch._runtime import sharing
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._state.cursor import start_of

_END = object()
_OWN_EPOCHS = (
    "its factory returns a pipeline that counts epochs of its own. Pass the pipeline itself, "
    "not a function that returns it"
)


class SourceOpener:
    """A factory or an iterable. It refuses a second pass over an iterator.

    Attributes:
        unresumable: Why no position in it can be restored, or "" if any can.
        draws: What makes its order random, where that is known, or else "".
        single_pass: Whether it is a one-shot iterator.
        indexed: Whether any item can be read alone.
    """

    def __init__(self, given: Any, *, takes_epoch: bool = False) -> None:
        if not (callable(given) or isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise TypeError(
                f"A source must be an iterable, or a function that returns one, not "
                f"{type(given).__name__}."
            )
        self.is_factory = callable(given)
        self.unresumable = "" if self.is_factory else why_unresumable(given)
        sampler = pytorch.random_sampler_in(given)
        self.draws = "" if sampler is None else f"torch's {type(sampler).__name__}"
        self.single_pass = isinstance(given, Iterator) and not _can_rewind(given)
        self.indexed = not self.is_factory and is_indexed(given)
        self._takes_epoch = takes_epoch
        # An iterator is handed to its one pass, so that the recipe does not keep it alive.
        self._given = [given]
        self._previous: Callable[[], object] = lambda: None

    def length(self) -> int | None:
        if not self.single_pass and not self.is_factory:
            with contextlib.suppress(Exception):  # Each library has its own way to say "unknown".
                return len(self._given[0])
        return None

    def one_pass(self, scope: Scope) -> contextlib.AbstractContextManager[None]:
        if self.single_pass or type(self._given[0]) in IN_MEMORY:
            return contextlib.nullcontext()
        return sharing.one_pass(scope, self._given[0])

    def make(self, epoch: int) -> list[Any]:
        """The iterable of a new pass, in a box that `iterate` empties."""
        try:
            given = self._given.pop() if self.single_pass else self._given[0]
        except IndexError:
            raise _second_pass() from None
        if self._takes_epoch:
            return [given(epoch)]
        return [given() if self.is_factory else given]

    def iterate(self, scope: Scope, box: list[Any], resuming: bool) -> Iterator[Any]:
        """The items of what `make` gave. Only a count of references says who else holds it."""
        rewinds = pytorch.is_from_torch(box[0])
        box[0] = iterate(box[0])
        shared = is_shared(box)
        if shared and not self.single_pass and not rewinds:
            self._remember(box[0])
        reader = reader_of(box[0])
        if reader is not None:
            scope.meter.opened = reader.as_opened()
        if reader is not None and reader.position.cursor != start_of(0):
            if not self._takes_epoch:
                scope.run.obstacle = _OWN_EPOCHS
                if resuming:
                    raise ValueError(f"This stream cannot be resumed: {_OWN_EPOCHS}.")
        is_borrowed = shared or self.single_pass or reader is not None
        iterator: Iterator[Any] = sharing.borrow(scope, box) if is_borrowed else box[0]
        if isinstance(iterator, types.GeneratorType):
            scope.on_close(partial(_close, iterator, scope.meter.name))
        return iterator

    def _remember(self, iterator: Iterator[Any]) -> None:
        if iterator is self._previous():
            raise _second_pass()
        try:
            self._previous = weakref.ref(iterator)
        except TypeError:  # As for `iter([])`. Someone else holds it anyway.
            self._previous = lambda: iterator


def skip(scope: Scope, iterator: Iterator[Any], done: int, wanted: int) -> None:
    """Takes `iterator` from item `done` to item `wanted`."""
    for count in range(done, wanted):
        scope.check()
        if next(iterator, _END) is _END:
            raise ends_early(wanted, count)


def ends_early(wanted: int, length: int) -> ValueError:
    return ValueError(
        f"The state is {wanted} items into the source, which now ends after {length}. "
        "Resume on the data that the state was saved with."
    )


def _close(generator: Generator[Any, Any, Any], name: str) -> None:
    """Dropping it is not enough, since whoever has looked at this thread's stack holds it too."""
    try:
        generator.close()
    except Exception:
        logging.exception("prefetch: %s raised an error as it was being closed.", name)


def _can_rewind(iterator: object) -> bool:
    return callable(iterator) or pytorch.is_from_torch(iterator)


def why_unresumable(given: object) -> str:
    if isinstance(given, Iterator):
        return (
            "its source is a one-shot iterator, which cannot be read again from its start. "
            "Build it in a factory: Pipeline(lambda: ...)"
        )
    if isinstance(given, set | frozenset):
        return "its source is a set, whose order differs between processes. Sort it"
    sampler = pytorch.random_sampler_in(given)
    if sampler is not None:
        return (
            f"torch's {type(sampler).__name__} draws from a generator that a state cannot hold. "
            "Use prefetch.DataLoader with shuffle=True or weights=, or a sampler with a fixed order"
        )
    return ""


def _second_pass() -> RuntimeError:
    return RuntimeError(
        "This pipeline has already made a pass over its source, a one-shot iterator. Build a "
        "fresh one in a factory, as in Pipeline(lambda: my_generator())."
    )
