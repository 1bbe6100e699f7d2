"""flax's `prefetch_to_device`, which has no thread of its own."""

from collections.abc import Iterator
from typing import Any

from flax import jax_utils

from benchmarks import by_hand
from benchmarks.harness import Source


def transfer(source: Source) -> Iterator[Any]:
    return by_hand.on_thread(jax_utils.prefetch_to_device(iter(source()), 1))
