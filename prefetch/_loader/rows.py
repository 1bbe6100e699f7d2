"""Which records make up each batch, as plain data."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Rows(NamedTuple):
    """The records of one batch.

    Attributes:
        epoch: The epoch that they belong to.
        indices: Those to read: at least one. Only planned ones are an array.
        real: How many of them count. 0 on a host with no rows of its own, which reads padding.
        size: How many rows the batch has if it is padded.
        examples: The records themselves, where an iterable dataset has already given them.
        repeats: For each, a number that gives a repeated index new random numbers, or 0.
        start: For a planned batch, where the global batch starts in its epoch.
        failed: The errors of those that are not to be read again, by their place in `indices`.
    """

    epoch: int
    indices: Any
    real: int
    size: int
    examples: list[Any] | None = None
    repeats: Sequence[int] | None = None
    start: int | None = None
    failed: Mapping[int, Exception] | None = None

    def key(self, row: int) -> tuple[object, ...]:
        """What the random numbers of one record depend on, besides the seed."""
        key = (self.epoch, built_in(self.indices[row]))
        if self.repeats is not None and self.repeats[row]:
            return (*key, self.repeats[row])
        return key


def built_in(index: Any) -> Any:
    """An index as built-in values, whose `repr` does not depend on a library or its version."""
    if type(index) is int:
        return index
    if isinstance(index, list | tuple):
        return [built_in(each) for each in index]
    if hasattr(index, "tolist"):
        return index.tolist()
    return operator.index(index) if hasattr(index, "__index__") else index


def some_of(indices: Any, most: int = 64) -> str:
    text = str(built_in(list(indices[:most])))
    return f"{text} and more" if len(indices) > most else text
