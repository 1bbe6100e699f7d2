"""Seeds a worker's global generators: those of `random`, NumPy and torch."""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch._runtime.workers.child.imports import after_import


class Generators:
    """A library that is imported in the middle of a record is seeded then, to the same effect."""

    def __init__(self) -> None:
        self._numpy_seed = 0
        self._torch_seed = 0
        self._numpy: Any = None
        self._torch: Any = None
        self._spared: set[str] = set()
        after_import("numpy.random", self._adopt_numpy)
        after_import("torch", self._adopt_torch)

    def __call__(self, key: int) -> None:
        """Seeds them from 64 random bits. torch is given the upper half."""
        # All three are Mersenne Twisters, so from one seed they could draw the same numbers.
        self._numpy_seed = key & 0xFFFFFFFF
        self._torch_seed = key >> 32
        if "random" not in self._spared:
            random.seed(key)
        if self._numpy and "np.random" not in self._spared:
            self._numpy.seed(self._numpy_seed)
        if self._torch and "torch" not in self._spared:
            self._torch.manual_seed(self._torch_seed)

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
        return {name: state for name, state in self._states().items() if name in self._spared}

    def _states(self) -> dict[str, object]:
        states: dict[str, object] = {"random": random.getstate()}
        states["np.random"] = pickle.dumps(np.random.get_state(legacy=False))
        if self._torch:
            states["torch"] = self._torch.get_state().numpy().tobytes()
        return states

    def _adopt_numpy(self) -> None:
        self._numpy = sys.modules["numpy.random"]
        self._numpy.seed(self._numpy_seed)

    def _adopt_torch(self) -> None:
        self._torch = sys.modules["torch"].default_generator
        self._torch.manual_seed(self._torch_seed)
