"""Reads a last stage that is not a buffer, on the caller's thread."""

import collections
from functools import partial
from typing import Any

from prefetch._runtime.scope import Cancelled
from prefetch._runtime.settings import Settings
from prefetch._runtime.stage import Pair, Pairs


class OnDemand:
    """Stands in for a `Channel`: `wait` makes the item, rather than wait for it."""

    def __init__(self, pairs: Pairs, settings: Settings) -> None:
        self.items: collections.deque[Pair] = collections.deque()
        self.error: BaseException | None = None
        self._pairs, self._run = pairs, settings.variables.run
        # Comparing JAX's settings takes longer than a cheap stage does, so it is done once.
        self._next: Any = partial(settings.call, next) if settings.differences() else next

    def wait(self) -> bool:
        try:
            if not self.items:
                self.items.append(self._run(self._next, self._pairs))
        except StopIteration:
            pass
        except BaseException as error:  # It has passed through the generators, and ended them.
            self.error = error
        if isinstance(self.error, Cancelled):
            raise Cancelled
        return bool(self.items) and self.error is None

    def taken(self) -> None:
        pass
