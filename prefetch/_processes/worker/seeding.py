"""Seeds a worker's RNGs for each record: the global ones, and those that the dataset owns."""

import ctypes
import hashlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from prefetch._processes.wire.modules import after_import
from prefetch._processes.wire.rngs import bit_generator, global_rngs

_TWISTER_BYTES = 625 * 4  # The words of a Mersenne Twister, and its position among them.
# Each library's method, and the bits of a key that it gets: a shift and a mask. All three are
# Mersenne Twisters, so from one seed they could give the same numbers.
_GLOBAL_SEEDS = {
    "random": ("seed", 0, 2**64 - 1),
    "numpy.random": ("seed", 0, 2**32 - 1),
    "torch": ("manual_seed", 32, 2**32 - 1),
}


class Seeder:
    """A library that is imported in the middle of a record is seeded then, to the same effect."""

    def __init__(self) -> None:
        self._key = 0
        self._globals: dict[str, Any] = {}
        self.switch_to([])
        for library in _GLOBAL_SEEDS:
            after_import(library, partial(self._adopt, library))

    def __call__(self, key: int, *, globals_only: bool = False) -> None:
        """Seeds them from 64 random bits."""
        self._key = key
        for seed, shift, mask in self._seeds:
            seed(key >> shift & mask)
        for rng in () if globals_only else self._owned:
            # Not before its first use, which may make a shuffle that all copies must share.
            if rng.is_used or rng.position() != rng.first:
                rng.is_used = True
                rng.seed(key ^ rng.salt)

    def switch_to(self, owned: list["OwnedRng"]) -> None:
        """For another copy of the work."""
        self._owned = owned
        self._seeds = list(map(self._seed_of, self._globals))

    def spare_those_changed_by(self, fn: Callable[[], object]) -> None:
        """Calls `fn`. The global RNGs that it seeds or uses are not seeded again in this copy."""
        before = self._states()
        fn()
        unchanged = (name for name, state in self._states().items() if state == before.get(name))
        self._seeds = list(map(self._seed_of, unchanged))

    def _states(self) -> dict[str, object]:
        return {name: OwnedRng(rng).first for name, rng in self._globals.items()}

    def _seed_of(self, library: str) -> tuple[Callable[[int], object], int, int]:
        method, shift, mask = _GLOBAL_SEEDS[library]
        return getattr(self._globals[library], method), shift, mask

    def _adopt(self, library: str) -> None:
        self._globals[library] = global_rngs()[library]
        seed, shift, mask = self._seed_of(library)
        seed(self._key >> shift & mask)
        self._seeds.append((seed, shift, mask))


class OwnedRng:
    """Its seeds depend on its first state, so that two RNGs that began equal stay equal."""

    state: Callable[[], object]
    seed: Callable[[int], object]

    def __init__(self, rng: Any) -> None:
        self._rng = rng
        self._bits = bits = bit_generator(rng)  # Keeps alive the memory that `state` may read.
        if isinstance(rng, random.Random):
            self.state, self.seed = rng.getstate, rng.seed
        elif not isinstance(bits, np.random.BitGenerator):
            self.state, self.seed = lambda: rng.get_state().numpy().tobytes(), rng.manual_seed
        elif type(bits) is np.random.MT19937:  # Its `state` takes 30 us to build.
            memory = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
            legacy = rng if isinstance(rng, np.random.RandomState) else np.random.RandomState(bits)
            self.state, self.seed = lambda: memory.raw, lambda key: legacy.seed(key >> 32)
        else:
            self.state, self.seed = lambda: repr(bits.state), self._seed_bits
        self.restart()

    def position(self) -> tuple[object, int]:
        """Changes with any use: NumPy's `spawn` leaves the state alone."""
        return self.state(), getattr(getattr(self._bits, "seed_seq", None), "n_children_spawned", 0)

    def restart(self) -> None:
        self.is_used = False
        self.first = self.position()
        self.salt = int.from_bytes(hashlib.blake2b(repr(self.first[0]).encode()).digest()[:8])

    def _seed_bits(self, key: int) -> None:
        self._bits.__init__(key)  # Setting `state` would not change what `spawn` gives.
        if isinstance(self._rng, np.random.RandomState):
            self._rng.set_state({**self._bits.state, "has_gauss": 0, "gauss": 0.0})
