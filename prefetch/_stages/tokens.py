"""What `pack` and `chunk` share: checked examples, and rows with segment ids and positions."""

from collections.abc import Hashable, KeysView, Mapping, Sequence
from typing import Any

import numpy as np

from prefetch._batch import leaves, marks
from prefetch._batch.padding import filled
from prefetch._batch.ragged import common_dtype
from prefetch._types import Array

Example = dict[Any, Array]
Lengths = int | Mapping[Any, int]
TokenFill = complex | Mapping[Any, complex]


def check_token_fill(fill: object) -> None:
    values = fill.values() if isinstance(fill, Mapping) else [fill]
    if not all(isinstance(value, leaves.NUMBERS) for value in values):
        raise TypeError(f"fill must be a number, or map keys to numbers, not {fill!r}.")


class ExampleChecker:
    """Turns each example into 1-D arrays, with any scalar repeated for each token."""

    def __init__(self, stage: str, fill: TokenFill, length: Lengths = 0) -> None:
        self._stage = stage
        self._fill = fill
        self._length = length
        self._keys: KeysView[Hashable] | None = None

    def __call__(self, given: Any, index: int) -> tuple[Example, int]:
        """The example, and the length of its longest field."""
        if (type(given) is not dict and not isinstance(given, Mapping)) or not given:
            raise TypeError(
                f"{self._stage} needs mappings of 1-D arrays, but example {index} is "
                f"{given!r:.60}. Wrap each in a dict, as in {{'tokens': tokens}}."
            )
        if given.keys() != self._keys:
            self._take_keys(given, index)
        example = {}
        scalars = []
        size = 0
        for key, value in given.items():
            if type(value) is not np.ndarray or value.ndim != 1 or value.dtype.kind not in "iuf":
                value = self._array(key, value, index)
            example[key] = value
            if not value.ndim:
                scalars.append(key)
            elif len(value) > size:
                size = len(value)
        if len(scalars) == len(example):
            raise ValueError(
                f"Example {index} has only scalars, so {self._stage} has no tokens to repeat them "
                "for. Give it a 1-D field."
            )
        for key in scalars:
            # With a length for each key, a scalar is repeated as often as its own row allows.
            most = self._length[key] if isinstance(self._length, Mapping) else size
            example[key] = np.broadcast_to(example[key], min(size, most))
        return example, size

    def _take_keys(self, given: Mapping[Any, Any], index: int) -> None:
        if self._keys is not None:
            raise ValueError(
                f"Example {index} has the fields {list(given)}, but those before it have "
                f"{list(self._keys)}. Give every example the same fields."
            )
        for key in given:
            for added in (f"{key}_segment_ids", f"{key}_positions"):
                if added in given:
                    raise ValueError(
                        f"{self._stage} adds {added!r}, which the examples have. Rename it."
                    )
        for key in self._fill if isinstance(self._fill, Mapping) else ():
            if key not in given:
                raise ValueError(
                    f"fill names {key!r}, but the examples have the fields {list(given)}."
                )
        if isinstance(self._length, Mapping) and self._length.keys() != given.keys():
            raise ValueError(
                f"pack has lengths for {list(self._length)}, but the examples have the fields "
                f"{list(given)}. Give each field a length."
            )
        self._keys = dict.fromkeys(given).keys()

    def _array(self, key: Hashable, value: object, index: int) -> Array:
        array = leaves.as_array(value, (key,))
        if array is None or array.ndim > 1:
            found = type(value).__name__ if array is None else f"of shape {array.shape}"
            raise ValueError(
                f"Field {key!r} of example {index} is {found}, but {self._stage} needs numbers or "
                "1-D arrays of them. Remove the field, or flatten it."
            )
        if isinstance(value, list) and not value:  # `[]` is float to NumPy.
            return np.zeros(0, np.int64)
        return np.asarray(array)


def make_rows(
    members: Sequence[Sequence[Example]], length: Lengths, fill: TokenFill
) -> list[Example]:
    """A row for each list of examples. All are made at once, since one alone is mostly overhead."""
    examples = [example for row in members for example in row]
    counts = np.array([len(row) for row in members])
    firsts = np.cumsum(counts) - counts
    segments = (np.arange(len(examples)) - np.repeat(firsts, counts) + 1).astype(np.int32)
    fields = {}
    for key in examples[0]:
        name = f"Field {key!r}"
        arrays = [example[key] for example in examples]
        sizes = np.array([len(array) for array in arrays])
        slots = length[key] if isinstance(length, Mapping) else length
        used = np.arange(slots) < np.add.reduceat(sizes, firsts)[:, None]
        starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        tokens = np.concatenate(arrays, dtype=common_dtype(name, arrays), casting="unsafe")
        padding = fill.get(key, 0) if isinstance(fill, Mapping) else fill
        for field, values, rest in (
            (key, tokens, padding),
            (f"{key}_segment_ids", np.repeat(segments, sizes), 0),
            (f"{key}_positions", (np.arange(len(starts)) - starts).astype(np.int32), 0),
        ):
            fields[field] = filled(name, used.shape, values.dtype, rest)
            fields[field][used] = values
    # Copies, since one row held in a shuffle buffer would otherwise keep all the others alive.
    made = [{name: rows[i].copy() for name, rows in fields.items()} for i in range(len(members))]
    for key in examples[0]:
        for row in made:
            marks.put(row[f"{key}_segment_ids"], marks.ZERO_ON_PADDING)
    return made
