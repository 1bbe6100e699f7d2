"""Numbers the loaders that have no seed, so that each has its own and a program still repeats.

The program has one count. Each call of a pipeline's function has another, which starts from 0, so
that a resume builds the same loaders. The stack says which call is running: a generator has no
context variables of its own, and setting one around each item would slow every source.
"""

import collections
import inspect
import threading
import traceback
from typing import Any

from prefetch._interpreter import is_shared
from prefetch._state.document import VERSION

# A frame from one of these means that a pipeline has called the code above it.
_CALLERS = ("prefetch._runtime.scope", "prefetch._workers.", "prefetch._processes.")

# By the id of a `torch.Generator` or None: that object, and its loaders for each initial seed.
_Count = dict[int, list[Any]]

_lock = threading.RLock()
_of_program: _Count = {}
_calls: dict[int, "FunctionCall"] = {}  # By the id of the frame that makes the call.


class Seed:
    """A loader's seed.

    Attributes:
        base: What the user gave, or else a generator's initial seed, or 0.
        is_default: Whether the user gave none, so that a state's seed may replace it.
    """

    def __init__(self, base: int, *, is_default: bool) -> None:
        self.value = self.base = base
        self.is_default = is_default
        self._is_numbered = self._is_fixed = not is_default
        self._taken: collections.Counter[int] = collections.Counter()

    def describe(self) -> str:
        return f"load(seed={self.value})"

    def number(self, generator: object) -> None:
        """Adds, once, how many loaders came before this one with the same `generator`, or none."""
        if self._is_numbered:
            return
        self._is_numbered = True
        with _lock:
            count = _current_count()
            for key in [key for key, box in count.items() if not is_shared(box)]:
                del count[key]  # Nobody else holds that generator.
            _, self._taken = count.setdefault(id(generator), [generator, self._taken])
            self.value = self.base + self._taken[self.base]
            self._taken[self.base] += 1

    def share(self) -> None:
        """Goes back to the seed that every host has, unless a state has set it."""
        self._is_numbered = True
        if not self._is_fixed:
            self.value = self.base

    def restore(self, value: int) -> None:
        """Takes a state's seed. Loaders that are built later count on from there."""
        self.value = value
        self._is_numbered = self._is_fixed = True
        self._taken[self.base] = max(self._taken[self.base], value - self.base + 1)


class FunctionCall:
    """A `with` block that calls a pipeline's function, and reads the iterable that it returns.

    Args:
        rules: The state format of the stream that makes the call.
        restarts: False for a one-shot iterator, which no resume reads again.
    """

    def __init__(self, rules: int = VERSION, restarts: bool = True) -> None:
        self.rules = rules
        self.count = {} if restarts else _of_program

    def __enter__(self) -> None:
        self._frame_id = id(inspect.currentframe().f_back)  # type: ignore[union-attr]
        _calls[self._frame_id] = self

    def __exit__(self, *_: object) -> None:
        del _calls[self._frame_id]


def inherited_rules() -> int:
    """A stream that a pipeline's function starts follows the outer stream's state format."""
    stack = traceback.walk_stack(inspect.currentframe()) if _calls else ()
    return next((call.rules for frame, _ in stack if (call := _calls.get(id(frame)))), VERSION)


def _current_count() -> _Count:
    """A function that is called for each item, as by `map`, has no count: its loaders get 0."""
    is_in_pipeline = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if call := _calls.get(id(frame)):
            return call.count
        is_in_pipeline |= str(frame.f_globals.get("__name__")).startswith(_CALLERS)
    return {} if is_in_pipeline else _of_program
