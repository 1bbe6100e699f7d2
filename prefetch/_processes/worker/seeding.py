"""Seeds a worker's RNGs for each record: the global ones, and those that the dataset owns."""

import contextlib
import ctypes
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from prefetch._processes.wire.modules import after_import
from prefetch._processes.wire.rngs import global_rngs

# Each costs every record a look or a seed. A dataset with more has one for each record or file.
_MOST_OWNED = 128
_TWISTER_BYTES = 625 * 4  # The words of a Mersenne Twister, and its position among them.
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


class Seeder:
    """A library that is imported in the middle of a record is seeded then, to the same effect."""

    def __init__(self) -> None:
        self._key = 0
        self._globals: dict[str, Any] = {}
        self._spared: set[str] = set()
        self._owned: list[OwnedRngs] = []
        self._list_seeds()
        for library in ("random", "numpy.random", "torch"):
            after_import(library, partial(self._adopt, library))

    def __call__(self, key: int) -> None:
        """Seeds them from 64 random bits."""
        self._key = key
        # All three are Mersenne Twisters, so from one seed they could give the same numbers.
        self._seed_python(key)
        self._seed_numpy(key & 0xFFFFFFFF)
        self._seed_torch(key >> 32)
        for owned in self._owned:
            owned.seed(key)

    def seed_globals(self, key: int) -> None:
        owned, self._owned = self._owned, []
        self(key)
        self._owned = owned

    def switch_to(self, *owned: "OwnedRngs") -> None:
        """For other copies of the work."""
        self._owned = [each for each in owned if each.all]
        self._spared = set()
        self._list_seeds()

    def spare_those_changed_by(self, fn: Callable[[], object]) -> None:
        """Calls `fn`. The global RNGs that it seeds or uses are not seeded again in this copy."""
        before = self._states()
        fn()
        self._spared = {name for name, state in self._states().items() if state != before.get(name)}
        self._list_seeds()

    def _states(self) -> dict[str, object]:
        return {name: _OwnedRng(rng).state() for name, rng in self._globals.items()}

    def _list_seeds(self) -> None:
        live = {name: rng for name, rng in self._globals.items() if name not in self._spared}
        self._seed_python = getattr(live.get("random"), "seed", abs)
        self._seed_numpy = getattr(live.get("numpy.random"), "seed", abs)
        self._seed_torch = getattr(live.get("torch"), "manual_seed", abs)

    def _adopt(self, library: str) -> None:
        rng = self._globals[library] = global_rngs()[library]
        self._list_seeds()
        if library == "torch":
            rng.manual_seed(self._key >> 32)
        else:
            rng.seed(self._key if library == "random" else self._key & 0xFFFFFFFF)


class OwnedRngs:
    """Those of one copy. Each is left alone until it is used, since it may make a fixed shuffle."""

    def __init__(self, rngs: Iterable[Any]) -> None:
        by_state: dict[int, Any] = {}
        for rng in rngs:
            if len(by_state) < _MOST_OWNED:
                by_state.setdefault(id(_bit_generator(rng)), rng)
        self.all = list(map(_OwnedRng, by_state.values()))

    def seed(self, key: int) -> None:
        for rng in self.all:
            if rng.is_used or rng.state() != rng.first:
                rng.is_used = True
                rng.seed(key ^ rng.salt)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """One that changes within this, as in `set_epoch`, has a new first state."""
        before = [rng.state() for rng in self.all]
        yield
        for rng, state in zip(self.all, before):
            if rng.state() != state:
                rng.restart()


class _OwnedRng:
    """Its seeds depend on its first state, so that two RNGs that began equal stay equal."""

    state: Callable[[], object]
    seed: Callable[[int], object]

    def __init__(self, rng: Any) -> None:
        self._rng = rng  # Keeps alive the memory that `state` may read.
        bits = _bit_generator(rng)
        if isinstance(rng, random.Random):
            self.state, self.seed = rng.getstate, rng.seed
        elif not isinstance(bits, np.random.BitGenerator):
            self.state, self.seed = lambda: rng.get_state().numpy().tobytes(), rng.manual_seed
        elif type(bits) is np.random.MT19937:  # Its `state` takes 30 us to build.
            memory = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
            legacy = rng if isinstance(rng, np.random.RandomState) else np.random.RandomState(bits)
            self.state, self.seed = lambda: memory.raw, lambda key: legacy.seed(key >> 32)
        else:
            self.state, self.seed = lambda: repr(bits.state), partial(_seed_bits, bits)
        self.restart()

    def restart(self) -> None:
        self.is_used = False
        self.first = self.state()
        self.salt = int.from_bytes(
            hashlib.blake2b(repr(self.first).encode(), digest_size=8).digest()
        )


def _seed_bits(bits: Any, key: int) -> None:
    if type(bits).__name__ != "PCG64":
        bits.state = type(bits)(key).state
        return
    # The default, at a fifth of the cost.
    state = {"state": key * _PCG_MULTIPLIER % 2**128, "inc": key << 1 | 1}
    bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}


def _bit_generator(rng: Any) -> Any:
    """`RandomState` has no public name for its own."""
    return getattr(rng, "_bit_generator", rng)
