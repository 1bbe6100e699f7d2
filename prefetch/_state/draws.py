"""Random numbers as pure functions of a key and a position.

Saved states rest on these values, so they use integer arithmetic alone, not NumPy's RNGs.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prefetch._types import Array

Permutation = Callable[[Array], Array]

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_SORT_UP_TO = 4096
_ROUNDS = 6
_MOST_TABLE_BITS = 12
_INDICES_AT_ONCE = 4096


class Shuffle(NamedTuple):
    """A shuffle of a source's items from `first` on, since a `skip` may leave out the others."""

    key: int
    first: int


def make_key(*parts: object) -> int:
    """A 64-bit key from strings, integers and tuples of them."""
    return int.from_bytes(hash_of(parts, 8), "big")


def hash_of(parts: tuple[object, ...], size: int) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).digest()


def draw(key: int, position: int) -> int:
    """The output of SplitMix64 at `position`."""
    x = (key + (position + 1) * _GOLDEN) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)


def uniform(key: int, positions: Array) -> Array:
    """Fractions from 0 up to 1, from the top 53 bits of each `draw`."""
    return (_draws(key, positions.astype(np.uint64)) >> np.uint64(11)) / 2.0**53


def permutation(key: int, n: int) -> Permutation:
    """A shuffle of `range(n)`, as a function that costs the same for any `n`."""
    if n <= _SORT_UP_TO:
        # A Feistel network is visibly uneven on a few elements.
        order = np.argsort(_draws(key, np.arange(n, dtype=np.uint64)), kind="stable")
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


def _draws(key: int, positions: Array) -> Array:
    """`draw`, on an array of uint64."""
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
    to_high = [_round(draw(key, i), low_bits, high_bits) for i in range(0, _ROUNDS, 2)]
    to_low = [_round(draw(key, i), high_bits, low_bits) for i in range(1, _ROUNDS, 2)]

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
        return _draws(key, half) >> np.uint64(64 - bits_out)

    if bits_in > _MOST_TABLE_BITS:
        return scramble
    table = scramble(np.arange(2**bits_in, dtype=np.uint64))
    return lambda half: table.take(half.view(np.int64))
