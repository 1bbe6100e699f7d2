"""Notices a source that overwrites an array which it has already handed over."""

import collections
import contextlib
import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from prefetch import _torch
from prefetch._batch import leaves, tree
from prefetch._batch.tree import Path
from prefetch._batch.types import Array

ITEMS_WATCHED = 4

_MOST_NODES = 256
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
    """Items can be any object, so this looks at a bounded part and never fails."""
    found = {}
    nodes: list[tuple[Path, Any]] = [((), item)]
    for path, value in itertools.islice(nodes, _MOST_NODES):
        if isinstance(value, Mapping) and not isinstance(value, dict | collections.UserDict):
            continue  # It may load its values when asked for them.
        with contextlib.suppress(Exception):
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                found[path] = np.asarray(value)
            elif _torch.is_tensor(value) and value.is_cpu:
                found[path] = _torch.tensor_to_numpy(value)
            elif not leaves.is_leaf(value):
                nodes += [((*path, key), child) for key, child in _some_children(value)]
    return found


def _some_children(value: object) -> list[tuple[object, object]]:
    node = tree.split(value) or tree.split_object(value)
    if node is None:
        return []
    return list(itertools.islice(zip(node.keys, node.children), _MOST_NODES))
