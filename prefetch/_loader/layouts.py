"""Keeps hosts that never talk to each other from giving one global batch two layouts.

A record that every host reads sets the layout, and a batch of narrower dtypes is widened to it.
A host whose batch still differs warns. So unless all hosts agree, at least one of them says so.
"""

import contextlib
from threading import Lock
from typing import Any

import numpy as np

from prefetch._batch.copies import copy_writable
from prefetch._batch.leaves import Arrays, Leaf
from prefetch._loader.assembling import Assembler, Loaded
from prefetch._loader.rows import Rows
from prefetch._memory.memory import ORDINARY
from prefetch._types import Batch, DType, Shape

# For each array by its name, its shape and the dtype that it will have on the devices.
Layout = dict[str, tuple[Shape, str]]

_REMEDY = (
    "Unless a later stage does so, give each field one dtype and shape in every batch, as with "
    "np.float32(x), or Pad([size])."
)
_UNCHECKED = (
    "Hosts may disagree on a batch: copies of the dataset's first record, which set the layout, "
    f"could not be collated. {_REMEDY}"
)


class Reference:
    """The layout of a batch of the shared record. One for each loader.

    Attributes:
        layout: None until the record has been collated, and if that has failed.
        epoch: In which it was last read.
    """

    def __init__(self) -> None:
        self.lock = Lock()
        self.layout: Layout | None = None
        self.epoch: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, ()


class LayoutCheck:
    """One for each pass."""

    def __init__(self, assembler: Assembler, reference: Reference, x64: bool, pads: bool) -> None:
        self._assembler = assembler
        self._reference = reference
        self._x64 = x64
        self._pads = pads

    def agree(self, rows: Rows, loaded: Loaded) -> Loaded:
        if not loaded.batches:
            return loaded
        (batch,) = loaded.batches
        layout = self._layout(batch)
        if layout == self._reference.layout:
            return loaded
        reference = self._reference_in_epoch(rows)
        if reference is None:
            return loaded._replace(disagreement=_UNCHECKED)
        batch, layout = self._widened(batch, reference)
        return Loaded(loaded.errors, [batch], _difference(layout, reference))

    def _reference_in_epoch(self, rows: Rows) -> Layout | None:
        """A dataset may change its layout with the epoch, as when images grow during training."""
        reference = self._reference
        with reference.lock:
            if reference.epoch != rows.epoch:
                reference.layout = self._read_reference(rows)
                reference.epoch = rows.epoch
            return reference.layout

    def _read_reference(self, rows: Rows) -> Layout | None:
        real = np.ones(rows.size, bool) if self._pads else None
        try:
            record = self._assembler.first_readable(rows.epoch)
            examples = [copy_writable(record) for _ in range(rows.size)]
            return self._layout(self._assembler.collate(rows, examples, ORDINARY, real))
        except Exception:  # A collator may need examples that differ.
            return None

    def _widened(self, batch: Batch, reference: Layout) -> tuple[Batch, Layout]:
        layout = self._layout(batch)
        if layout == reference or not layout:
            return batch, layout

        def widen(leaf: Leaf) -> Any:
            _, wanted = reference.get(leaf.name, ((), ""))
            if wanted in ("", layout[leaf.name][1]):
                return leaf.array
            with contextlib.suppress(TypeError):  # NumPy does not know every type of JAX's.
                common = np.result_type(leaf.array.dtype, wanted)
                if self._on_devices(common) == wanted:
                    return leaf.array.astype(common)
            return leaf.array

        widened = Arrays(batch).map(widen)
        if self._layout(widened) == layout:
            return batch, layout
        return widened, self._layout(widened)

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
    for name in sorted(layout | reference):
        if layout.get(name) != reference.get(name):
            return (
                f"Hosts may disagree on a batch: {name} is {_text(layout, name)} on this one, and "
                f"{_text(reference, name)} in a batch of the dataset's first record. {_REMEDY}"
            )
    return ""


def _text(layout: Layout, name: str) -> str:
    if name not in layout:
        return "no array"
    shape, dtype = layout[name]
    return f"{dtype}{list(shape)}"
