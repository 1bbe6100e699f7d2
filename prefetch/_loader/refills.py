"""Notices a dataset whose `__getitem__` refills one buffer, and then reads it safely."""

import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch import _torch
from prefetch._batch.copies import copy_arrays, copy_containers
from prefetch._batch.leaves import map_leaves
from prefetch._core.fingerprint import fingerprint
from prefetch._locks import Lock

_RECORDS_WATCHED = 16
_LONGEST_WAIT = 0.25
_LARGEST_IN_FULL = 2**18  # Bytes.


class _Sighting(NamedTuple):
    record: object
    holder: object  # Kept, so that its address is not given to another.
    contents: int


class RefillGuard:
    """Watches the first records of a pass for one that changes what an earlier one returned.

    An array that several of them share may be a constant. It is looked at again for every batch.

    Attributes:
        trusted: Whether the dataset can be read directly from now on.
        refills: Whether it cannot. Its records are then read one at a time, and copied.
    """

    def __init__(self, dataset: Any, *, trusted: bool = False) -> None:
        self.trusted = trusted
        self.refills = False
        self._dataset = dataset
        self._watched = 0
        self._sightings: dict[tuple[str, int], _Sighting] = {}
        self._shared: dict[tuple[str, int], _Sighting] = {}
        self._read_safely: set[str] = set()  # Indices, until their batch is made.
        self._readers: set[object] = set()
        self._latest_reader: object = None
        self._alone = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RefillGuard, (self._dataset,), {"trusted": self.trusted}

    @property
    def has_seen_enough(self) -> bool:
        return self.trusted or self._watched >= _RECORDS_WATCHED

    def read(self, index: object) -> Any:
        reader = object()
        self._readers.add(reader)
        self._latest_reader = reader
        try:
            if self.refills:
                self._readers.discard(reader)
                return self._read_alone(index)
            overlapped = len(self._readers) > 1
            example = self._dataset[index]
            if self._watched >= _RECORDS_WATCHED:
                return example
            kept = copy_containers(example)
            overlapped = overlapped or self._latest_reader is not reader
            if not overlapped and _addresses(kept).isdisjoint(_addresses(example)):
                self._read_safely.add(repr(index))
            self._watch(index, example, suspect=overlapped)
        finally:
            self._readers.discard(reader)
        self._wait_for_a_second_record()
        return kept

    def watch_all(self, indices: Sequence[object], examples: Sequence[object]) -> None:
        """For records that were read in one call.

        Reading one again may shift the dataset's draws. So that is only for records that are equal,
        or that all have the very same arrays.
        """
        first = _array_addresses(examples[0]) if examples and not self.has_seen_enough else set()
        are_alike = bool(first) and all(_array_addresses(each) == first for each in examples)
        seen = set()
        for index, example in zip(indices, examples):
            if not self.has_seen_enough and not self.refills:
                whole = fingerprint(example)
                self._watch(index, example, suspect=are_alike or whole in seen)
                seen.add(whole)
        self.look_again()

    def look_again(self) -> None:
        for sighting in self._shared.copy().values():
            if not self.refills and _contents(sighting.holder) != sighting.contents:
                self._condemn()

    def spoilt_among(self, indices: Sequence[object]) -> list[int]:
        """The places of the records that must be read again. To be asked once for each batch."""
        self.look_again()
        refills = self.refills
        spoilt = []
        for place, index in enumerate(indices if refills or self._read_safely else ()):
            if refills and repr(index) not in self._read_safely:
                spoilt.append(place)
            self._read_safely.discard(repr(index))
        return spoilt

    def _read_alone(self, index: object) -> Any:
        with self._alone:
            while self._readers:  # Only those that began before the verdict stay long.
                time.sleep(0.0001)
            self._read_safely.add(repr(index))
            return copy_arrays(self._dataset[index])

    def _watch(self, index: object, example: object, suspect: bool) -> None:
        for address, holder in _refillable(example):
            now = _Sighting(index, holder, _contents(holder))
            earlier = self._sightings.setdefault(address, now)
            if earlier is now or repr(earlier.record) == repr(index):
                continue
            if suspect and not self._shared:
                self._probe(earlier.record, index)
            self._shared[address] = earlier
        self.look_again()
        self._watched += 1
        if self._watched >= _RECORDS_WATCHED:
            self._sightings = {}
            self.trusted = not (self._shared or self.refills)

    def _probe(self, first: object, second: object) -> None:
        """Two reads at once may both have seen only what the later one wrote."""
        try:
            example = self._dataset[first]
            before = [_contents(holder) for _, holder in _refillable(example)]
            self._dataset[second]
        except Exception:  # It may have only `__getitems__`.
            return
        if [_contents(holder) for _, holder in _refillable(example)] != before:
            self._condemn()

    def _wait_for_a_second_record(self) -> None:
        """Or a batch of one could be delivered before there is anything to compare it with."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._sightings and self._watched < 2 and self._readers:
            if time.monotonic() > deadline:
                return
            time.sleep(0.0005)

    def _condemn(self) -> None:
        self.refills = True
        self.trusted = False


def _contents(holder: object) -> int:
    """A fingerprint would miss a small change, as in a one-hot row."""
    array = _torch.tensor_to_numpy(holder) if _torch.is_tensor(holder) else holder
    if isinstance(array, np.ndarray) and array.flags.writeable and array.nbytes <= _LARGEST_IN_FULL:
        return zlib.crc32(array.tobytes())
    return fingerprint(holder)


def _addresses(example: object) -> set[tuple[str, int]]:
    return {address for address, _ in _refillable(example)}


def _array_addresses(example: object) -> set[int]:
    return {address for kind, address in _addresses(example) if kind == "memory"}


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
