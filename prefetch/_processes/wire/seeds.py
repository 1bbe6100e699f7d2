"""Seeds a worker's RNGs for each record: the global ones, and those that the dataset owns."""

import contextlib
import ctypes
import functools
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from prefetch._processes.wire import modules
from prefetch._processes.wire.imports import after_import

# Each costs every record a look or a seed. A dataset with more has one for each record or file.
_MOST_OWNED = 128
_SEARCH_DEPTH = 9
_TWISTER_BYTES = 625 * 4  # The words of a Mersenne Twister, and its position among them.
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


class Seeder:
    """A library that is imported in the middle of a record is seeded then, to the same effect."""

    def __init__(self) -> None:
        self._key = 0
        self._globals: dict[str, Any] = {}
        self._spared: set[str] = set()
        self._unused: list[_OwnedRng] = []
        self._used: list[_OwnedRng] = []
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
        if self._unused and any(rng.has_moved() for rng in self._unused):
            self._used += [rng for rng in self._unused if rng.has_moved()]
            self._unused = [rng for rng in self._unused if not rng.has_moved()]
        for rng in self._used:
            rng.seed(key ^ rng.salt)

    def seed_globals(self, key: int) -> None:
        owned = self._unused, self._used
        self._unused, self._used = [], []
        self(key)
        self._unused, self._used = owned

    def start_copy(self, rngs: Iterable[Any]) -> None:
        """Each is left alone until it has been used, since it may be making a fixed shuffle."""
        by_state: dict[int, Any] = {}
        for rng in rngs:
            if len(by_state) < _MOST_OWNED:
                by_state.setdefault(id(_bit_generator(rng)), rng)
        self._unused, self._used = list(map(_OwnedRng, by_state.values())), []
        self._spared = set()
        self._list_seeds()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """An owned RNG that changes within this, as in `set_epoch`, has a new first state."""
        before = {rng: rng.state() for rng in self._unused + self._used}
        yield
        changed = [rng for rng, state in before.items() if rng.state() != state]
        self._used = [rng for rng in self._used if rng not in changed]
        self._unused = [rng for rng in before if rng not in self._used]
        for rng in changed:
            rng.restart()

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


class _OwnedRng:
    """Its seeds depend on its first state, so that two RNGs that began equal stay equal."""

    state: Callable[[], object]
    seed: Callable[[int], object]

    def __init__(self, rng: Any) -> None:
        self._rng = rng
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
        self._first = self.state()
        digest = hashlib.blake2b(pickle.dumps(self._first), digest_size=8).digest()
        self.salt = int.from_bytes(digest)

    def has_moved(self) -> bool:
        return self.state() != self._first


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


def global_rngs() -> dict[str, Any]:
    """By the name of their module, for those that have been imported."""
    found = {"random": random.randint.__self__}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        found["numpy.random"] = sys.modules["numpy.random"].rand.__self__
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
    return found


def rng_types() -> tuple[type, ...]:
    torch = [sys.modules["torch"].Generator] if "torch" in sys.modules else []
    return (random.Random, np.random.Generator, np.random.RandomState, *torch)


def owned_rngs(objects: Iterable[Any]) -> list[Any]:
    """Those among `objects` that have a state, less the global ones."""
    kinds = rng_types()
    rngs = [each for each in objects if issubclass(type(each), kinds)]
    others = set(map(id, global_rngs().values()))
    return [x for x in rngs if id(x) not in others and not isinstance(x, random.SystemRandom)]


def rngs_of_program() -> list[Any]:
    """Those that the variables of its own modules lead to."""
    variables = [vars(each) for each in modules.imported().values() if modules.is_own(each)]
    return owned_rngs(modules.reachable(variables, _SEARCH_DEPTH))


@functools.lru_cache(maxsize=1)  # Forks inherit it.
def rngs_of_libraries(names: tuple[str, ...]) -> list[Any]:
    """Those that the variables of these modules lead to, if they are installed."""
    found = filter(None, map(modules.imported().get, names))
    variables = [vars(module) for module in found if not modules.is_own(module)]
    return owned_rngs(modules.reachable(variables, _SEARCH_DEPTH))
