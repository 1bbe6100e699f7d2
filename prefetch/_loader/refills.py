"""Notices a dataset that refills an example which is still needed, and then reads it safely.

It makes no read of its own. The proof is memory that was returned for two records in use at once,
and whose contents have changed.
"""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from threading import Lock, get_ident
from typing import Any

import numpy as np

from prefetch._batch import reuse
from prefetch._batch.copies import copy_arrays, copy_writable
from prefetch._errors import log_warning
from prefetch._state.fingerprint import fingerprint

_RECORDS_WATCHED = 16
_WATCHED_IN_ONE_CALL = 8
_REMEDY = "Return a new array for each example."

Address = tuple[str, int]


@dataclasses.dataclass
class RefillFindings:
    """What a loader's passes have found out about its dataset."""

    trusted: bool = False
    refills: bool = False


@dataclasses.dataclass
class _Sighting:
    """An array or a container that the dataset has returned.

    Attributes:
        holder: Kept, so that its address is not given to another.
        record: The latest that it was returned for, and `thread` where that was.
        is_contested: Whether it has been in two records that were, or may be, needed at once.
        is_delivered: Whether a batch has held this very memory.
    """

    holder: object
    contents: int
    record: str
    thread: int
    is_contested: bool = False
    is_delivered: bool = False
    has_changed: bool = False


class RefillGuard:
    """One for each pass. It watches the first records, and after them only memory that they share.

    Args:
        threads: How many read the dataset side by side, or 0 if the reads take turns with the loop.
        holds: Whether an example is needed until its batch is made. A transform's is not.
    """

    def __init__(self, dataset: Any, findings: RefillFindings, threads: int, holds: bool) -> None:
        self.findings = findings
        self._dataset = dataset
        self._threads = threads
        self._holds = holds
        self._left_to_watch = _RECORDS_WATCHED + threads  # So that some thread reads twice.
        self._sightings: dict[Address, _Sighting] = {}
        self._reused: dict[Address, _Sighting] = {}
        # Watched records, until their batch is made: whether each is sure to have been whole,
        self._is_whole: dict[str, bool] = {}
        self._spare_copies: dict[str, object] = {}  # and then a copy from that moment.
        self._has_delivered_in_doubt = False
        self._is_between_batches = True
        self._readers: set[object] = set()
        self._latest_reader: object = None
        self._alone = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RefillGuard, (self._dataset, self.findings, self._threads, self._holds)

    def read(self, index: object, take: Callable[[Any], Any]) -> Any:
        """`take(dataset[index])`."""
        reader = object()
        self._readers.add(reader)
        self._latest_reader = reader
        try:
            if self.findings.refills:
                self._readers.discard(reader)
                return take(self._read_alone(index))
            was_alone = len(self._readers) == 1
            self.begin_reading()
            example = self._dataset[index]
            taken = take(example)
            if self._is_watching():
                spare = copy_writable(example) if self._holds else taken
                was_alone = was_alone and self._latest_reader is reader
                self._watch(repr(index), example, spare if was_alone else example)
            return taken
        finally:
            self._readers.discard(reader)

    def begin_reading(self) -> None:
        """What the program changes between two batches is no refill."""
        if self._is_between_batches and not self._threads:
            self._is_between_batches = False
            for sighting in self._reused.values():
                sighting.contents = _contents(sighting.holder)

    def watch_all(self, indices: Sequence[object], examples: Sequence[object]) -> None:
        """For records that were read in one call."""
        if self._is_watching():
            for index, example in zip(indices[:_WATCHED_IN_ONE_CALL], examples):
                self._watch(repr(index), example, example, in_one_call=True)
        self._judge()

    def mend(
        self, indices: Sequence[object], results: list[Any], read_again: Callable[[int], Any]
    ) -> list[Any]:
        """The results of a batch that is about to be made, with any spoilt ones replaced."""
        self._judge()
        self._is_between_batches = True
        refills = self.findings.refills
        if not refills and not self._is_whole:
            return results
        mended = list(results)
        for row, record in enumerate(map(repr, indices)):
            is_whole = self._is_whole.pop(record, None)
            spare = self._spare_copies.pop(record, results[row])
            if refills:
                mended[row] = spare if is_whole else read_again(row)
                self._is_whole.pop(record, None)
            elif is_whole is False:
                self._has_delivered_in_doubt = True
        return mended

    def note_delivered(self, batch: object) -> None:
        if self._sightings:
            for address, _ in _refillable(batch):
                if sighting := self._sightings.get(address):
                    sighting.is_delivered = True

    def _is_watching(self) -> bool:
        """Memory that one thread refills in good time may yet be returned on another."""
        if self.findings.trusted:
            return False
        reused = self._reused.copy().values()
        return self._left_to_watch > 0 or any(sighting.has_changed for sighting in reused)

    def _read_alone(self, index: object) -> Any:
        with self._alone:
            while self._readers:  # Only those that began before the finding stay long.
                time.sleep(0.0001)
            example = copy_arrays(self._dataset[index])
            self._spare_copies.pop(repr(index), None)
            self._is_whole[repr(index)] = True
            return example

    def _watch(
        self, record: str, example: object, spare: object, in_one_call: bool = False
    ) -> None:
        thread = get_ident()
        found = dict(_refillable(example))
        for address, holder in found.items():
            sighting = self._sightings.get(address) or self._reused.get(address)
            if sighting is None and self._left_to_watch > 0:
                first = _Sighting(holder, _contents(holder), record, thread)
                sighting = self._sightings.setdefault(address, first)
            if sighting is None or sighting.record == record:
                continue
            is_needed = (self._holds or in_one_call) and sighting.record in self._is_whole
            if is_needed or (self._threads > 1 and sighting.thread != thread):
                sighting.is_contested = True
            sighting.record = record
            sighting.thread = thread
            self._reused[address] = sighting
        is_whole = spare is not example and found.keys().isdisjoint(dict(_refillable(spare)))
        self._is_whole[record] = is_whole
        if is_whole and self._holds:
            self._spare_copies[record] = spare
        self._judge()
        self._left_to_watch -= 1
        if self._left_to_watch <= 0:
            self._sightings = {}
            self.findings.trusted = not (self._reused or self.findings.refills)

    def _judge(self) -> None:
        for sighting in self._reused.copy().values():
            if self.findings.refills:
                return
            if not sighting.has_changed:
                sighting.has_changed = _contents(sighting.holder) != sighting.contents
            if sighting.has_changed and (sighting.is_contested or sighting.is_delivered):
                self._condemn(self._has_delivered_in_doubt or sighting.is_delivered)

    def _condemn(self, is_too_late: bool) -> None:
        self.findings.refills = True
        self.findings.trusted = False
        finding = (
            "The dataset refills an example that is still in use. From here on its records are "
            "read one at a time and copied, and spoilt ones are read again."
        )
        if is_too_late:
            message = f"{finding} Those that have been delivered may be wrong. {_REMEDY}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            log_warning(f"{finding} {_REMEDY}")


def _contents(holder: object) -> int:
    return reuse.checksum(holder) if isinstance(holder, np.ndarray) else fingerprint(holder)


def _refillable(example: object) -> Iterator[tuple[Address, object]]:
    """The example itself if it can change, and each of its arrays, with where they lie."""
    if isinstance(example, dict | list) or hasattr(example, "__dict__"):
        yield ("object", id(example)), example
    for array in reuse.arrays_in(example).values():
        if array.size:
            yield ("memory", array.ctypes.data), array
