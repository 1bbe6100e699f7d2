"""Gives each host's part of a global batch the same shapes and dtypes, with no communication.

Every host collates a batch of the dataset's first record: the layout batch. A batch with narrower
dtypes is widened to match it, and any other difference is reported.
"""

import contextlib
from threading import Lock
from typing import Any

import numpy as np

from prefetch._batch import marks
from prefetch._batch.batcher import Batcher
from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.ownership import copy_writable
from prefetch._loader.assembling import Assembler, Loaded
from prefetch._loader.rows import Rows
from prefetch._memory.memory import ORDINARY
from prefetch._types import Batch, DType, Shape

# For each array by its name, its shape and the dtype that it will have on the devices.
Layout = dict[str, tuple[Shape, str]]


class Reference:
    """The layout that all hosts share. One for each loader.

    Attributes:
        padding: The layout batch, if it is to serve when this host has no real rows.
        epoch: In which the first record was last read.
    """

    def __init__(self) -> None:
        self.lock = Lock()
        self.layout: Layout | None = None
        self.padding: Batch | None = None
        self.epoch: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, ()


class LayoutCheck:
    def __init__(
        self, assembler: Assembler, batcher: Batcher, reference: Reference, x64: bool
    ) -> None:
        self._assembler = assembler
        self._batcher = batcher
        self._reference = reference
        self._x64 = x64

    def padding_batch(self, rows: Rows) -> Loaded | None:
        """For a host with no real rows, which must not give the user's collator other records."""
        if rows.real or self._batcher.fresh:
            return None
        batch = self._reference_in_epoch(rows).padding
        return None if batch is None else Loaded([], [copy_writable(batch)])

    def agree(self, rows: Rows, loaded: Loaded) -> Loaded:
        if not loaded.batches:
            return loaded
        (batch,) = loaded.batches
        layout = self._layout(batch)
        if layout == self._reference.layout:
            return loaded
        wanted = self._reference_in_epoch(rows).layout
        if wanted is None:  # With no layout batch, this host's batches must at least match.
            wanted = self._reference.layout = layout
        if layout and layout != wanted:
            widened = Arrays(batch).map(lambda x: marks.carry(x.array, self._widened(x, wanted)))
            if self._layout(widened) != layout:
                batch, layout = widened, self._layout(widened)
        return Loaded(loaded.errors, [batch], _difference(layout, wanted))

    def _reference_in_epoch(self, rows: Rows) -> Reference:
        """A dataset may change its layout with the epoch, as when images grow during training."""
        reference = self._reference
        with reference.lock:
            if reference.epoch != rows.epoch:
                reference.layout = reference.padding = None
                with contextlib.suppress(Exception):  # A collator may need examples that differ.
                    self._collate_first_record(rows)
                reference.epoch = rows.epoch
        return reference

    def _collate_first_record(self, rows: Rows) -> None:
        real = np.zeros(rows.size, bool) if self._batcher.pad_last else None
        record = self._assembler.first_readable(rows.epoch)
        examples = [copy_writable(record) for _ in range(rows.size)]
        batch = self._assembler.collate(rows, examples, ORDINARY, real)
        self._reference.layout = self._layout(batch)
        if real is not None and not self._batcher.fresh:
            self._reference.padding = copy_writable(batch)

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
        if self._x64 or name == "complex64":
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
