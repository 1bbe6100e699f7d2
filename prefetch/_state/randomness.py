"""Random numbers as pure functions of a key and a position, and a NumPy RNG for each record.

Saved states rest on these values. So orders use integer arithmetic alone, not NumPy's RNGs.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from prefetch._types import Array

Permutation = Callable[[Array], Array]

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_SORT_UP_TO = 4096
_ROUNDS = 6
_MOST_TABLE_BITS = 12
_INDICES_AT_ONCE = 4096

Key = tuple[object, ...]
Seed = Any  # Anything that `PCG64` takes.

_WORDS = 4
_FEWEST_AT_ONCE = 8
_MOST_AT_ONCE = 512


class Shuffle(NamedTuple):
    """A shuffle of a source's items from `first` on, since a `skip` may leave out the others."""

    key: int
    first: int


def make_key(*parts: object) -> int:
    """A 64-bit key from strings, integers and tuples of them."""
    return int.from_bytes(hash_of(parts, 8), "big")


def hash_of(parts: tuple[object, ...], size: int) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).digest()


def random_bits(key: int, position: int) -> int:
    """The output of SplitMix64 at `position`."""
    x = (key + (position + 1) * _GOLDEN) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)


def uniform(key: int, positions: Array) -> Array:
    """Fractions from 0 up to 1, from the top 53 bits of `random_bits`."""
    return (_random_bits_of(key, positions.astype(np.uint64)) >> np.uint64(11)) / 2.0**53


def permutation(key: int, n: int) -> Permutation:
    """A shuffle of `range(n)`, as a function that costs the same for any `n`."""
    if n <= _SORT_UP_TO:
        # A Feistel network is visibly uneven on a few elements.
        order = np.argsort(_random_bits_of(key, np.arange(n, dtype=np.uint64)), kind="stable")
        return lambda positions: order[positions]
    network = _feistel(key, (n - 1).bit_length())

    def shuffled(positions: Array) -> Array:
        values = network(positions.astype(np.uint64))
        # The network shuffles a power of two: follow each cycle until it is back in range.
        outside = np.flatnonzero(values >= n)
        while outside.size:
            values[outside] = network(values[outside])
            outside = outside[values[outside] >= n]
        return values.astype(np.int64)

    return shuffled


def shuffled_indices(positions: range, total: int, shuffles: Sequence[Shuffle]) -> Iterator[int]:
    """The index of the item at each of `positions`, in a source of `total` items."""
    steps = [(first, permutation(key, max(0, total - first))) for key, first in shuffles]
    for start in range(0, len(positions), _INDICES_AT_ONCE):
        block = positions[start : start + _INDICES_AT_ONCE]
        indices = np.arange(block.start, block.stop, block.step)
        for first, permute in steps:
            indices = first + permute(indices - first)
        yield from indices.tolist()


def _random_bits_of(key: int, positions: Array) -> Array:
    """`random_bits`, on an array of uint64."""
    u = np.uint64
    x = positions * u(_GOLDEN) + u((key + _GOLDEN) & _MASK)
    x = (x ^ (x >> u(30))) * u(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u(27))) * u(0x94D049BB133111EB)
    return x ^ (x >> u(31))  # type: ignore[no-any-return]


def _feistel(key: int, bits: int) -> Permutation:
    """A shuffle of `range(2**bits)`, on arrays of uint64."""
    u = np.uint64
    low_bits = bits // 2
    high_bits = bits - low_bits
    to_high = [_round(random_bits(key, i), low_bits, high_bits) for i in range(0, _ROUNDS, 2)]
    to_low = [_round(random_bits(key, i), high_bits, low_bits) for i in range(1, _ROUNDS, 2)]

    def network(values: Array) -> Array:
        high = values >> u(low_bits)
        low = values & u(2**low_bits - 1)
        for first, second in zip(to_high, to_low):
            high ^= first(low)
            low ^= second(high)
        return (high << u(low_bits)) | low  # type: ignore[no-any-return]

    return network


def _round(key: int, bits_in: int, bits_out: int) -> Callable[[Array], Array]:
    def scramble(half: Array) -> Array:
        return _random_bits_of(key, half) >> np.uint64(64 - bits_out)

    if bits_in > _MOST_TABLE_BITS:
        return scramble
    table = scramble(np.arange(2**bits_in, dtype=np.uint64))
    return lambda half: table.take(half.view(np.int64))


def generator(seed: Seed) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed))


def seed_of(key: Key) -> int:
    return int.from_bytes(hash_of(key, 4 * _WORDS), "big")


def seeds_of(keys: Sequence[Key]) -> list[Seed]:
    """Each gives the same RNG as `seed_of` its key.

    Most of the cost of `default_rng(integer)` is its `SeedSequence`, which hashes the integer. Here
    that hash is taken of many integers at once. NumPy promises never to change it.
    """
    if len(keys) < _FEWEST_AT_ONCE:
        return [seed_of(key) for key in keys]
    hashes = [hash_of(key, 4 * _WORDS) for key in keys]
    words = np.frombuffer(b"".join(hashes), ">u4").reshape(-1, _WORDS)
    lowest_first = words.T[::-1].astype(np.uint32, order="C")
    return list(map(_HashedSeed, hashes, _states(lowest_first)))


def numbered_seeds(key: Key, first: int) -> Iterator[Seed]:
    """The seeds of `(*key, n)` from `first` on. The blocks grow, so a short epoch wastes little."""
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
