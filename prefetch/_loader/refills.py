"""Notices a dataset whose `__getitem__` refills one buffer, and then reads it safely."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch import _torch
from prefetch._batch.copies import copy_arrays
from prefetch._batch.leaves import map_leaves
from prefetch._core.fingerprint import fingerprint
from prefetch._locks import Lock

_RECORDS_WATCHED = 16


class _Sighting(NamedTuple):
    record: object
    holder: object  # Kept, so that its address is not given to another.
    contents: int


class RefillGuard:
    """Watches the first records of a pass for one that changes what an earlier one returned.

    Attributes:
        trusted: Whether the dataset can be read directly from now on.
        refills: Whether it cannot. Its records are then read one at a time, and copied.
    """

    def __init__(self, dataset: Any, *, trusted: bool = False) -> None:
        self.trusted = trusted
        self.refills = False
        self._dataset = dataset
        self._sightings: dict[tuple[str, int], _Sighting] = {}
        self._unguarded: list[object] = []  # The indices read before there was a verdict.
        self._readers: set[object] = set()
        self._probed = False
        self._alone = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RefillGuard, (self._dataset,), {"trusted": self.trusted}

    def read(self, index: object) -> Any:
        reader = object()
        self._readers.add(reader)
        try:
            if not self.refills:
                overlapped = len(self._readers) > 1
                example = self._dataset[index]
                self._watch(index, example, overlapped or len(self._readers) > 1)
                return example
        finally:
            self._readers.discard(reader)
        with self._alone:
            while self._readers:  # Only those that began before the verdict stay long.
                time.sleep(0.0001)
            return copy_arrays(self._dataset[index])

    def watch_all(self, indices: Sequence[object], examples: Sequence[object]) -> None:
        """For records that were read in one call."""
        for index, example in zip(indices, examples):
            if not self.trusted and not self.refills:
                self._watch(index, example, overlapped=True)

    def may_be_spoilt(self, index: object) -> bool:
        return self.refills and any(index is each or index == each for each in self._unguarded)

    def _watch(self, index: object, example: object, overlapped: bool) -> None:
        self._unguarded.append(index)
        for address, holder in _refillable(example):
            now = _Sighting(index, holder, fingerprint(holder))
            earlier = self._sightings.setdefault(address, now)
            # Slices of two lengths may start at one address, so the earlier one is looked at again.
            if earlier is not now and fingerprint(earlier.holder) != earlier.contents:
                self.refills = True
            elif overlapped and earlier is not now and not self._probed:
                self._probe(earlier.record, index)
        if len(self._unguarded) >= _RECORDS_WATCHED and not self.refills:
            self.trusted = True
            self._sightings = {}
        if self.refills:
            self.trusted = False

    def _probe(self, first: object, second: object) -> None:
        """Two reads at once may both have seen only what the later one wrote."""
        self._probed = True
        example = self._dataset[first]
        before = fingerprint(example)
        self._dataset[second]
        if fingerprint(example) != before:
            self.refills = True


def _refillable(example: object) -> Iterator[tuple[tuple[str, int], object]]:
    """The example itself if it can change, and each of its arrays, with where they lie."""
    if isinstance(example, dict | list) or hasattr(example, "__dict__"):
        yield ("object", id(example)), example
    found: list[Any] = []
    try:
        map_leaves(found.append, example)
    except ValueError:  # It contains itself, which is for its collator to judge.
        return
    for leaf in found:
        if _torch.is_tensor(leaf) and leaf.is_cpu and leaf.numel():
            yield ("memory", leaf.data_ptr()), leaf.detach()
        elif isinstance(leaf, np.ndarray) and leaf.size:
            yield ("memory", leaf.ctypes.data), leaf
