"""Shows a `RefillGuard` the first calls of a dataset's `__getitems__`."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from prefetch._loader.refills import RefillGuard
from prefetch._locks import Lock


class FirstCalls:
    """They come one at a time, so that each shows what it has written."""

    def __init__(self, guard: RefillGuard) -> None:
        self._guard = guard
        self._are_over = False
        self._has_passed_a_batch = False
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
            self._has_passed_a_batch = True
            self._are_over = self._guard.has_seen_enough
        elif self._has_passed_a_batch:
            warnings.warn(
                "The dataset's __getitems__ refills one array for all its examples, so the rows of "
                "the first batch may have been equal. Return a new array for each example.",
                RuntimeWarning,
                stacklevel=2,
            )
