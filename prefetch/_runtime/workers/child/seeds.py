"""Seeds a worker's global generators: those of `random`, NumPy and torch."""

import random
import sys
from typing import Any

from prefetch._runtime.workers.child.imports import after_import


class Generators:
    """A library that is imported in the middle of a record is seeded then, to the same effect."""

    def __init__(self) -> None:
        self._numpy_seed = 0
        self._torch_seed = 0
        self._numpy: Any = None
        self._torch: Any = None
        after_import("numpy.random", self._adopt_numpy)
        after_import("torch", self._adopt_torch)

    def seed(self, key: int) -> None:
        """`key` has 64 random bits. torch is given its upper half."""
        # All three are Mersenne Twisters, so from one seed they could draw the same numbers.
        self._numpy_seed = key & 0xFFFFFFFF
        self._torch_seed = key >> 32
        random.seed(key)
        if self._numpy:
            self._numpy.seed(self._numpy_seed)
        if self._torch:
            self._torch.manual_seed(self._torch_seed)

    def _adopt_numpy(self) -> None:
        self._numpy = sys.modules["numpy.random"]
        self._numpy.seed(self._numpy_seed)

    def _adopt_torch(self) -> None:
        self._torch = sys.modules["torch"].default_generator
        self._torch.manual_seed(self._torch_seed)
