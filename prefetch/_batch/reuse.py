"""Notices a source that overwrites an array which it has already handed over."""

import contextlib
import zlib
from typing import Any

import numpy as np

from prefetch._batch import tree
from prefetch._interop import pytorch
from prefetch._types import Array, Path

ITEMS_WATCHED = 4

_MOST_NODES = 256
_MOST_IN_LIST = 16
_MOST_SAMPLES = 4096
_LARGEST_IN_FULL = 2**18  # Bytes.


class Watcher:
    """Compares each of the first few items with the one before it. It speaks once at most."""

    def __init__(self) -> None:
        self._seen = 0
        self._last: tuple[Any, dict[Path, int]] = (None, {})  # As one, for several threads.

    def remember(self, item: Any) -> None:
        self._seen += 1
        if self._seen < ITEMS_WATCHED:
            self._last = (item, _checksums(item))
        else:
            self._last = (None, {})

    def overwritten_by(self, item: Any) -> str | None:
        """The name of an array of the last item that has changed since, and is in `item` too."""
        last, before = self._last
        if not before:
            return None
        after = _checksums(last)
        new_arrays = arrays_in(item)
        for path, array in arrays_in(last).items():
            changed = before.get(path) != after.get(path)
            if changed and path in new_arrays and np.may_share_memory(array, new_arrays[path]):
                self._seen = ITEMS_WATCHED
                return tree.describe(path, "item")
        return None


def checksum(array: Array) -> int:
    """Of a small array in full, since a one-hot row changes little, and of a large one in part."""
    if array.nbytes > _LARGEST_IN_FULL:
        array = array.flat[:: array.size // _MOST_SAMPLES + 1]
    return zlib.crc32(array.tobytes())


def _checksums(item: Any) -> dict[Path, int]:
    return {path: checksum(array) for path, array in arrays_in(item).items()}


def arrays_in(item: Any) -> dict[Path, Array]:
    """Those in a bounded part of it."""
    found = {}
    for path, leaf, _ in tree.walk(item, _MOST_NODES, _MOST_IN_LIST):
        with contextlib.suppress(Exception):  # NumPy may have no dtype for a tensor.
            if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
                found[path] = np.asarray(leaf)
            elif pytorch.is_tensor(leaf) and leaf.is_cpu:
                found[path] = pytorch.tensor_to_numpy(leaf)
    return found
