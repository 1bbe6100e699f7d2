"""Shows a `RefillGuard` the first calls of a dataset's `__getitems__`."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from prefetch._loader.refills import RefillGuard
from prefetch._locks import Lock

_MOST_CALLS_ALONE = 2


class FirstCalls:
    """They come one at a time, so that each shows what it has written.

    Attributes:
        cancelled: Whether the pass has been, so that no call should begin after its wait.
    """

    def __init__(self, guard: RefillGuard) -> None:
        self.cancelled = False
        self._guard = guard
        self._are_over = False
        self._passed = 0
        self._one_call = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FirstCalls, (self._guard,)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with self._one_call:
            if not self._are_over:
                yield
                return
        yield

    def stop_watching(self) -> None:
        self._are_over = True

    def watch(self, indices: Sequence[object], examples: Sequence[object]) -> None:
        self._guard.watch_all(indices, examples)
        if not self._guard.refills:
            self._passed += 1
            self._are_over = self._guard.has_seen_enough or self._passed >= _MOST_CALLS_ALONE
        elif self._passed:
            warnings.warn(
                "The dataset's __getitems__ refills one array for all its examples, so the rows of "
                "the first batches may have been equal. Return a new array for each example.",
                RuntimeWarning,
                stacklevel=2,
            )
