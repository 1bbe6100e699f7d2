"""Finds the RNGs of `random`, NumPy and torch: the global ones, and those that others own."""

import functools
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from prefetch._processes.wire import modules

_SEARCH_DEPTH = 9


def global_rngs() -> dict[str, Any]:
    """By the name of their module, for those that have been imported."""
    found = {"random": random.randint.__self__}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        found["numpy.random"] = sys.modules["numpy.random"].rand.__self__
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
    return found


def global_rng(library: str) -> Any:
    __import__(library)
    return global_rngs()[library]


def kinds() -> tuple[type, ...]:
    torch = [sys.modules["torch"].Generator] if "torch" in sys.modules else []
    numpy = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    return (random.Random, *numpy, *torch)


def among(objects: Iterable[Any]) -> list[Any]:
    """One RNG for each state that `objects` have, less the global ones."""
    objects, bases = list(objects), kinds()
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, bases)}
    rngs = [each for each in objects if type(each) in wanted] if wanted else []
    # A later one replaces an earlier, so a wrapper stands for its bit generator.
    rngs.sort(key=lambda rng: not isinstance(rng, np.random.BitGenerator))
    by_state = {id(bit_generator(x)): x for x in rngs if not isinstance(x, random.SystemRandom)}
    for rng in global_rngs().values():
        by_state.pop(id(bit_generator(rng)), None)
    return list(by_state.values())


def bit_generator(rng: Any) -> Any:
    """`RandomState` has no public name for its own."""
    return getattr(rng, "_bit_generator", rng)


def of_program() -> list[Any]:
    """Those that the variables of its own modules lead to."""
    variables = [vars(sys.modules[name]) for name in modules.own_names() if name in sys.modules]
    return among(modules.reachable(variables, _SEARCH_DEPTH))


@functools.lru_cache(maxsize=1)  # Forks inherit it.
def of_libraries(names: tuple[str, ...]) -> list[Any]:
    """Those that the variables of these modules lead to, if they are installed."""
    found = filter(None, map(modules.imported().get, names))
    variables = [vars(module) for module in found if not modules.is_own(module)]
    return among(modules.reachable(variables, _SEARCH_DEPTH))
