"""jaxline's `py_prefetch`."""

from collections.abc import Iterable
from typing import Any

from jaxline import utils

from benchmarks.harness import Source


def hand_over(source: Source, size: int) -> Iterable[Any]:
    return utils.py_prefetch(source, size)
