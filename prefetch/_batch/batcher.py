"""Makes one batch from its examples, for `batch`, `bucket` and `DataLoader`."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from prefetch import _checks
from prefetch._batch import leaves, marks, padding, tree
from prefetch._batch.collate import Collate, collate_into
from prefetch._batch.host_fields import has_host_rows
from prefetch._batch.ownership import copy_writable
from prefetch._interop import lazy_jax, pytorch
from prefetch._memory.memory import Memory
from prefetch._types import Array, Batch, Collator, Path


class Batcher:
    """The checked options, and the calls that apply them.

    Attributes:
        fresh: Whether the collator is the library's own, so that no user code has seen the arrays.
    """

    def __init__(
        self,
        collate_fn: Collator | None,
        drop_last: bool,
        pad_last: bool,
        mask_key: Hashable = None,
    ) -> None:
        _checks.function("collate_fn", collate_fn, optional=True)
        if drop_last and pad_last:
            raise ValueError("Pass drop_last=True or pad_last=True, not both.")
        if mask_key is not None and not pad_last:
            raise ValueError("mask_key has no effect without pad_last=True. Pass that too.")
        self.collate_fn: Any = Collate() if collate_fn is None else collate_fn
        self.drop_last = bool(drop_last)
        self.pad_last = bool(pad_last)
        self.mask_key = mask_key
        self.fresh = type(self.collate_fn) is Collate

    def __call__(self, examples: list[Any], size: int, memory: Memory) -> Batch:
        if self.pad_last:
            return self.padded(examples, np.arange(size) < len(examples), memory)
        return self.collate(examples, memory)

    def collate(self, examples: Any, memory: Memory) -> Batch:
        if self.fresh:
            return collate_into(self.collate_fn, examples, memory)
        return self.collate_fn(examples)

    def padded(self, examples: list[Any], real: Array, memory: Memory) -> Batch:
        """A batch of `len(real)` rows, with its mask.

        Args:
            examples: One for each true entry of `real`. If none is true, those to pad with.
            real: Which rows have an example.
            memory: Where the library's own collator writes.
        """
        if self.fresh:
            rows = examples if real.all() else [examples[i] for i in _sources(real)]
            batch = collate_into(self.collate_fn, rows, memory, real=real)
            return padding.add_mask(batch, real, self.mask_key)
        kept = [example for example in examples if example is not None]
        real = real & (np.cumsum(real) <= len(kept))
        batch = kept if self.collate_fn is list else self.collate_fn(list(examples))
        if _is_list_of(kept, batch):
            return padding.with_mask(_padded_examples(batch, real), real, self.mask_key)
        return padding.add_mask(_padded_result(batch, len(kept), real), real, self.mask_key)


def _sources(real: Array) -> Array:
    """For each row, the number of the example that it holds. A padding row holds the last."""
    return np.where(real, np.cumsum(real) - 1, -1)


def _is_list_of(examples: list[Any], batch: Batch) -> bool:
    """Whether `batch` is the examples themselves, rather than a list of fields."""
    is_as_long = type(batch) is list and len(batch) == len(examples) > 0
    return is_as_long and set(map(id, batch)) <= set(map(id, examples))


def _padded_examples(examples: list[Any], real: Array) -> list[Any]:
    """The padding examples are copies, since a later `map` may work in place."""

    def blank(leaf: Any) -> Any:
        return leaf if marks.of(leaf).padding is None else padding.blank(leaf)

    return [
        examples[i] if i >= 0 else leaves.map_leaves(blank, copy_writable(examples[-1]))
        for i in _sources(real)
    ]


def _padded_result(batch: Batch, count: int, real: Array) -> Batch:
    """Checks that a collator's result has `count` rows, and moves them to the `real` ones."""

    def is_host_column(value: Any) -> bool:
        return has_host_rows(value) and len(value) == count

    fields, build = tree.flatten(batch, lambda x: leaves.is_column(x) or is_host_column(x))
    columns = {key for key, x in fields.items() if is_host_column(x) or _check_rows(x, key, count)}
    if not columns:
        raise _no_rows(f"its result, a {type(batch).__name__}, has no such array or list", count)
    if real.all():
        return batch
    sources = _sources(real)
    return build(iter([_take(x, sources) if key in columns else x for key, x in fields.items()]))


def _check_rows(value: Any, path: Path, count: int) -> bool:
    """Whether `value` is an array. Raises if it is one without a row for each example."""
    if pytorch.is_opaque(value) or marks.of(value).is_joined:
        raise _no_rows(f"{tree.describe(path)} is joined, packed or sparse", count)
    is_tensor = pytorch.is_tensor(value) and value.ndim  # Not converted: it may be on a GPU.
    array = value if is_tensor else leaves.array_with_rows(value, path)
    if array is not None and len(array) != count:
        raise _no_rows(f"{tree.describe(path)} has shape {tuple(array.shape)}", count)
    return array is not None


def _no_rows(problem: str, count: int) -> ValueError:
    return ValueError(
        "With pad_last=True, collate_fn must give one row for each example that is not None. "
        f"There are {count}, but {problem}. Pad the examples first, and collate them afterwards: "
        "pass collate_fn=list, pad_last=True, and add .map(lambda b: (collate_fn(b[0]), b[1]))."
    )


def _take(column: Any, sources: Array) -> Any:
    """Keeps the column's type. An empty array gives zeros."""
    if isinstance(column, list | tuple):
        return type(column)(column[i] for i in sources) if column else column
    if not len(column):
        return np.zeros((len(sources), *column.shape[1:]), np.asarray(column).dtype)
    if not lazy_jax.is_array(column) and not pytorch.is_tensor(column):
        column = np.asanyarray(column)
    return marks.carry(column, lazy_jax.in_place(lambda x: x[sources], column))
