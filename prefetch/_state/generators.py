"""The NumPy RNGs that users' functions are given, one for each record.

Most of the cost of `default_rng(integer)` is its `SeedSequence`, which hashes the integer. Here
that hash is taken of many integers at once. NumPy promises never to change it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from prefetch._state.draws import hash_of
from prefetch._types import Array

Key = tuple[object, ...]
Seed = Any  # Anything that `PCG64` takes.

_WORDS = 4
_FEWEST_AT_ONCE = 8
_MOST_AT_ONCE = 512


def generator(seed: Seed) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed))


def seed_of(key: Key) -> int:
    return int.from_bytes(hash_of(key, 4 * _WORDS), "big")


def seeds_of(keys: Sequence[Key]) -> list[Seed]:
    """Each gives the same RNG as `seed_of` its key."""
    if len(keys) < _FEWEST_AT_ONCE:
        return [seed_of(key) for key in keys]
    hashes = [hash_of(key, 4 * _WORDS) for key in keys]
    words = np.frombuffer(b"".join(hashes), ">u4").reshape(-1, _WORDS)
    lowest_first = words.T[::-1].astype(np.uint32, order="C")
    return list(map(_HashedSeed, hashes, _states(lowest_first)))


def numbered_seeds(key: Key, first: int) -> Iterator[Seed]:
    """The seeds of `(*key, n)` from `first` on. The blocks grow, so a short run wastes little."""
    count = 1
    while True:
        yield from seeds_of([(*key, n) for n in range(first, first + count)])
        first += count
        count = min(2 * count, _MOST_AT_ONCE)


class _HashedSeed(ISpawnableSeedSequence):
    """A `SeedSequence` that knows its answer to `PCG64`, and builds a real one for all else."""

    def __init__(self, entropy: bytes, state: Array) -> None:
        self._entropy = entropy
        self._state = state

    @functools.cached_property
    def _real(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(int.from_bytes(self._entropy, "big"))

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == _WORDS and dtype is np.uint64:
            return self._state.copy()
        return self._real.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._real.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __reduce__(self) -> Any:
        return self._real.__reduce__()


def _states(entropy: Array) -> Array:
    """`SeedSequence(column).generate_state(4, uint64)` for each column of four 32-bit words."""
    pool = _hash(entropy, _MIXING[: _WORDS + 1])
    for source in range(_WORDS):
        others = [word for word in range(_WORDS) if word != source]
        used = _WORDS + source * len(others)
        hashed = _hash(pool[source], _MIXING[used : used + _WORDS])
        pool[others] = _fold(pool[others] * np.uint32(0xCA01F9DD) - hashed * np.uint32(0x4973F715))
    halves = _hash(np.concatenate([pool, pool]), _OUTPUT)
    return halves.T.astype("<u4", order="C").view("<u8").astype(np.uint64)


def _hash(words: Array, constants: Array) -> Array:
    return _fold((words ^ constants[:-1]) * constants[1:])


def _fold(words: Array) -> Array:
    return words ^ (words >> np.uint32(16))  # type: ignore[no-any-return]


def _column_of_constants(first: int, factor: int, count: int) -> Array:
    return np.array([[first * factor**i % 2**32] for i in range(count)], np.uint32)


_MIXING = _column_of_constants(0x43B0D7E5, 0x931E8875, _WORDS**2 + 1)
_OUTPUT = _column_of_constants(0x8B51F9DD, 0x58F38DED, 2 * _WORDS + 1)
