"""Reads a last stage that is not a buffer, on the caller's thread."""

import collections
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from prefetch._runtime.scope import Cancelled
from prefetch._runtime.settings import Settings
from prefetch._state.cursor import Pair, Pairs

T = TypeVar("T")


class OnDemand(Generic[T]):
    """Stands in for a `Channel`: `wait` makes the item, rather than wait for it."""

    def __init__(self, pairs: Pairs[T], settings: Settings) -> None:
        self.items: collections.deque[Pair[T]] = collections.deque()
        self.error: BaseException | None = None
        self._in_context = settings.variables.run
        self._next: Callable[[], Pair[T]] = pairs.__next__
        # Comparing JAX's settings takes longer than a cheap stage does, so it is done once.
        if settings.differences():
            self._next = partial(settings.call, self._next)

    def wait(self) -> bool:
        try:
            if not self.items:
                self.items.append(self._in_context(self._next))
        except StopIteration:
            pass
        except BaseException as error:  # It has passed through the generators, and ended them.
            self.error = error
        if isinstance(self.error, Cancelled):
            raise Cancelled
        return bool(self.items) and self.error is None

    def taken(self) -> None:
        pass
