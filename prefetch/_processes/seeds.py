"""Seeds a worker's global generators, of `random`, NumPy and torch, and watches its others."""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from prefetch._processes.imports import after_import

_FRESH = 624  # The position of a Mersenne Twister that has just been seeded.
_MOST_WATCHED = 16
_PARTS_WATCHED = 32
GENERATOR_NAMES = frozenset({"Random", "RandomState", "Generator"})


def global_generators() -> dict[str, Any]:
    """By the name of their module, for those that have been imported."""
    found = {"random": random.randint.__self__}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        found["numpy.random"] = sys.modules["numpy.random"].rand.__self__
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
    return found


def is_generator(value: object) -> bool:
    """Whether it is one of those libraries' generators, and not a global one."""
    kind = type(value)
    if kind.__name__ not in GENERATOR_NAMES:
        return False
    is_theirs = kind.__module__.startswith(("random", "numpy.random", "torch"))
    return is_theirs and all(value is not each for each in global_generators().values())


class OwnGenerators:
    """Notes how the first records move the generators that a copy of the work holds.

    If two different records take one between the same two states, they have had the same draws.
    """

    def __init__(self, generators: list[Any]) -> None:
        self._generators = generators[:_MOST_WATCHED]
        self._states = list(map(_digest, self._generators))
        self._seen: list[tuple[bytes, str]] = []
        self.parts_left = _PARTS_WATCHED if generators else 0

    def look(self, record: str) -> None:
        self.parts_left -= 1
        states = list(map(_digest, self._generators))
        self._seen += [(old + new, record) for old, new in zip(self._states, states) if new != old]
        self._states = states

    def take_seen(self) -> list[tuple[bytes, str]]:
        seen, self._seen = self._seen, []
        return seen


def _digest(generator: Any) -> bytes:
    if type(generator).__module__.startswith("torch"):
        state = generator.get_state().numpy().tobytes()
    elif isinstance(generator, random.Random):
        state = pickle.dumps(generator.getstate())
    else:
        state = pickle.dumps(getattr(generator, "bit_generator", generator))
    return hashlib.blake2b(state, digest_size=16).digest()


def _seeds_from(seed: int) -> dict[str, object]:
    """What `Generators._seeds` finds once each has been given this one."""
    _, words, _ = random.Random(seed).getstate()
    state: Any = np.random.RandomState(seed).get_state(legacy=False)["state"]
    return {"random": words, "numpy.random": state["key"].tobytes(), "torch": seed}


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

    def seeded_by(self, fn: Callable[[], object]) -> list[str]:
        """Calls `fn`, and names those that it leaves with a new seed, which will not last.

        Not if that is the worker's own, as in torch's recipe: the records' have the same source.
        """
        before = self._seeds()
        own = _seeds_from(self._key >> 32)
        fn()
        return [
            name.replace("numpy", "np")
            for name, seed in self._seeds().items()
            if seed not in (before.get(name, seed), own[name]) and name not in self._spared
        ]

    def _seeds(self) -> dict[str, object]:
        """What tells a seed, for each that has one or has not been drawn from since."""
        seeds: dict[str, object] = {}
        _, words, _ = random.getstate()
        if words[-1] == _FRESH:
            seeds["random"] = words
        state: Any = np.random.get_state(legacy=False)["state"]
        if state.get("pos") == _FRESH:
            seeds["numpy.random"] = state["key"].tobytes()
        if "torch" in self._known:
            seeds["torch"] = self._known["torch"].initial_seed()
        return seeds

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
