"""A loader's tasks and their results, as plain data."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch._types import Batch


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

    def with_python_indices(self) -> "Rows":
        if isinstance(self.indices, np.ndarray):  # Datasets expect Python's integers.
            return self._replace(indices=self.indices.tolist())
        return self


class Loaded(NamedTuple):
    """What became of one batch's records.

    Attributes:
        errors: Each bad record's place in the batch, and its error.
        batches: One, or none if there is nothing to deliver.
        disagreement: How the batch differs from the layout that the hosts share, if it does.
        seconds: Those spent on reading, transforming and collating, if they were measured.
    """

    errors: list[tuple[int, BaseException]]
    batches: list[Batch]
    disagreement: str = ""
    seconds: tuple[float, ...] = ()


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
