"""Keeps hosts that never talk to each other from giving one global batch two layouts.

A record that every host reads sets the layout, and a batch of narrower dtypes is widened to it.
A host whose batch still differs reads the next host's rows too. So unless all hosts agree, at least
one of them finds out.
"""

import contextlib
from typing import Any

import numpy as np

from prefetch._batch.leaves import Arrays, Leaf
from prefetch._batch.memory import ORDINARY
from prefetch._batch.types import Batch, DType, Shape
from prefetch._loader.assembling import Assembler, Loaded
from prefetch._loader.fetching import Fetcher
from prefetch._loader.rows import Plan, Rows

# For each array by its name, its shape and the dtype that it will have on the devices.
Layout = dict[str, tuple[Shape, str]]


class LayoutCheck:
    """One for each pass."""

    def __init__(
        self, fetcher: Fetcher, assembler: Assembler, plan: Plan, host: int, x64: bool, pads: bool
    ) -> None:
        self._fetcher = fetcher
        self._assembler = assembler
        self._plan = plan
        self._host = host
        self._x64 = x64
        self._pads = pads
        self._references: dict[int, Layout] = {}  # By the number of rows.

    def agree(self, rows: Rows, loaded: Loaded) -> Loaded:
        if not loaded.batches:
            return loaded
        reference = self._reference(rows)
        batch, layout = self._widened(loaded.batches[0], reference)
        disagreement = ""
        if layout != reference:
            disagreement = self._compare_with_next_host(rows, layout, reference)
        return Loaded(loaded.errors, [batch], disagreement)

    def _reference(self, rows: Rows) -> Layout:
        if rows.size not in self._references:
            layout: Layout = {}
            with contextlib.suppress(Exception):  # Then every batch is compared with the next's.
                examples = [self._assembler.first_readable(rows.epoch)] * rows.size
                real = np.ones(rows.size, bool) if self._pads else None
                layout = self._layout(self._assembler.collate(rows, examples, ORDINARY, real))
            self._references[rows.size] = layout
        return self._references[rows.size]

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

    def _compare_with_next_host(self, rows: Rows, layout: Layout, reference: Layout) -> str:
        assert rows.start is not None
        other = (self._host + 1) % self._plan.host_count
        starts = range(rows.start, rows.start + 1)
        (theirs,) = self._plan.rows(rows.epoch, starts, rows.size * self._plan.host_count, other)
        theirs = theirs._replace(indices=theirs.indices.tolist())
        loaded = self._assembler.assemble(theirs, self._fetcher.read_all(theirs), ORDINARY)
        for batch in loaded.batches:
            _, their_layout = self._widened(batch, reference)
            for name in sorted(layout | their_layout):
                if layout.get(name) != their_layout.get(name):
                    return (
                        f"Hosts disagree on a batch: {name} is {_text(layout, name)} on this one "
                        f"and {_text(their_layout, name)} on host {other}. Give the field one "
                        "dtype and shape in every record, as with np.float32(x), or a fixed Pad."
                    )
        return ""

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


def _text(layout: Layout, name: str) -> str:
    if name not in layout:
        return "no array"
    shape, dtype = layout[name]
    return f"{dtype}{list(shape)}"
