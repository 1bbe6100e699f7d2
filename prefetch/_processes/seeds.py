"""Seeds a worker's global generators: those of `random`, NumPy and torch."""

import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from prefetch._processes.imports import after_import


def global_generators() -> dict[str, Any]:
    """By the name of their module, for those that have been imported."""
    found = {"random": random.randint.__self__}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        found["numpy.random"] = sys.modules["numpy.random"].rand.__self__
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
    return found


class Generators:
    """A library that is imported in the middle of a record is seeded then, to the same effect."""

    def __init__(self) -> None:
        self._key = 0
        self._known: dict[str, Any] = {}
        self._spared: set[str] = set()
        for library in ("random", "numpy.random", "torch"):
            after_import(library, partial(self._adopt, library))

    def __call__(self, key: int) -> None:
        """Seeds them from 64 random bits."""
        self._key = key
        for library in self._known:
            if library not in self._spared:
                self._seed(library)

    def spare_those_changed_by(self, fn: Callable[[], object]) -> None:
        """Calls `fn`. Those that it seeds or draws from are not seeded until `spare_none`."""
        before = self._states()
        fn()
        self._spared = {name for name, state in self._states().items() if state != before.get(name)}

    def spare_none(self) -> None:
        self._spared = set()

    def spared_states(self) -> dict[str, object]:
        if not self._spared:
            return {}
        states = self._states()
        return {
            name.replace("numpy", "np"): states[name] for name in states if name in self._spared
        }

    def _seed(self, library: str) -> None:
        """All three are Mersenne Twisters, so from one seed they could draw the same numbers."""
        generator = self._known[library]
        if library == "torch":
            generator.manual_seed(self._key >> 32)
        else:
            generator.seed(self._key if library == "random" else self._key & 0xFFFFFFFF)

    def _states(self) -> dict[str, object]:
        states: dict[str, object] = {"random": random.getstate()}
        states["numpy.random"] = pickle.dumps(np.random.get_state(legacy=False))
        if "torch" in self._known:
            states["torch"] = self._known["torch"].get_state().numpy().tobytes()
        return states

    def _adopt(self, library: str) -> None:
        self._known = {**self._known, library: global_generators()[library]}
        self._seed(library)
