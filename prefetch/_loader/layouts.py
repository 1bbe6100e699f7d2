"""Gives each host's part of a global batch the same shapes and dtypes, with no communication.

Every host collates a batch of the dataset's first record: the layout batch. A batch with narrower
dtypes is widened to match it, and any other difference is reported.
"""

import contextlib
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np

from prefetch._batch import marks
from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.ownership import copy_writable
from prefetch._loader.rows import Loaded, Rows
from prefetch._types import Batch, DType, Shape

# For each array by its name, its shape and the dtype that it will have on the devices.
Layout = dict[str, tuple[Shape, str]]


class LayoutCheck:
    """One for each loader. `make` collates the layout batch.

    Attributes:
        serves_padding: Whether the layout batch is to serve when this host has no real rows.
        x64: JAX's setting.
    """

    def __init__(self, serves_padding: bool, x64: bool = False) -> None:
        self.serves_padding = serves_padding
        self.x64 = x64
        self._lock = Lock()
        self._wanted: Layout | None = None
        self._padding: Batch | None = None
        self._epoch: int | None = None  # In which the first record was last read.

    def __reduce__(self) -> tuple[Any, ...]:
        return LayoutCheck, (self.serves_padding, self.x64)

    def padding_batch(self, rows: Rows, make: Callable[[Rows], Batch]) -> Loaded | None:
        """For a host with no real rows, which must not give the user's collator other records."""
        if rows.real or not self.serves_padding:
            return None
        _, batch = self._in_epoch(rows, make)
        return None if batch is None else Loaded([], [copy_writable(batch)])

    def agree(self, rows: Rows, loaded: Loaded, make: Callable[[Rows], Batch]) -> Loaded:
        if not loaded.batches:
            return loaded
        (batch,) = loaded.batches
        layout = self._layout(batch)
        if layout == self._wanted:
            return loaded
        wanted, _ = self._in_epoch(rows, make)
        if wanted is None:  # With no layout batch, this host's batches must at least match.
            wanted = self._wanted = layout
        if layout and layout != wanted:
            widened = Arrays(batch).map(lambda x: marks.carry(x.array, self._widened(x, wanted)))
            if self._layout(widened) != layout:
                batch, layout = widened, self._layout(widened)
        return Loaded(loaded.errors, [batch], _difference(layout, wanted))

    def _in_epoch(self, rows: Rows, make: Callable[[Rows], Batch]) -> tuple[Layout | None, Batch]:
        """A dataset may change its layout with the epoch, as when images grow during training."""
        with self._lock:
            if self._epoch != rows.epoch:
                self._wanted = self._padding = None
                with contextlib.suppress(Exception):  # A collator may need examples that differ.
                    batch = make(rows)
                    self._wanted = self._layout(batch)
                    self._padding = copy_writable(batch) if self.serves_padding else None
                self._epoch = rows.epoch
            return self._wanted, self._padding

    def _widened(self, leaf: Leaf, layout: Layout) -> Any:
        _, wanted = layout.get(leaf.name, ((), ""))
        if wanted and wanted != self._on_devices(leaf.array.dtype):
            with contextlib.suppress(TypeError):  # NumPy does not know every type of JAX's.
                common = np.result_type(leaf.array.dtype, wanted)
                if self._on_devices(common) == wanted:
                    return leaf.array.astype(common)
        return leaf.array

    def _layout(self, batch: Batch) -> Layout:
        try:
            arrays = Arrays(batch).leaves
        except ValueError:  # It holds no array.
            return {}
        return {x.name: (tuple(x.array.shape), self._on_devices(x.array.dtype)) for x in arrays}

    def _on_devices(self, dtype: DType) -> str:
        name = getattr(dtype, "name", str(dtype))
        if self.x64 or name == "complex64":
            return name
        return name.replace("64", "32").replace("128", "64")


def _difference(layout: Layout, reference: Layout) -> str:
    def describe(field: tuple[Shape, str] | None) -> str:
        return "no array" if field is None else f"{field[1]}{list(field[0])}"

    for name in sorted(layout | reference):
        if layout.get(name) != reference.get(name):
            return (
                f"All hosts need the same shapes and dtypes, but {name} is "
                f"{describe(layout.get(name))} here and {describe(reference.get(name))} in a batch "
                "of the dataset's first record. Cast or pad this field, as with np.float32(x) or "
                "Pad([size]): in the dataset, in collate_fn, or in a map on this loader."
            )
    return ""
