"""Notices a source that overwrites an array which it has already handed over."""

import collections
import contextlib
import itertools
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


class Watcher:
    """Compares each of the first few items with the one before it. It speaks once at most."""

    def __init__(self) -> None:
        self._seen = 0
        self._last: tuple[Any, dict[Path, bytes]] = (None, {})  # As one, for several threads.

    def remember(self, item: Any) -> None:
        self._seen += 1
        if self._seen < ITEMS_WATCHED:
            self._last = (item, _samples(item))
        else:
            self._last = (None, {})

    def overwritten_by(self, item: Any) -> str | None:
        """The name of an array of the last item that has changed since, and is in `item` too."""
        last, before = self._last
        if not before:
            return None
        after = _samples(last)
        new_arrays = _arrays(item)
        for path, array in _arrays(last).items():
            changed = before.get(path) != after.get(path)
            if changed and path in new_arrays and np.may_share_memory(array, new_arrays[path]):
                self._seen = ITEMS_WATCHED
                return tree.describe(path, "item")
        return None


def _samples(item: Any) -> dict[Path, bytes]:
    """Some bytes of each array in `item`, at a cost that does not grow with its size."""
    return {
        path: array.flat[:: array.size // _MOST_SAMPLES + 1].tobytes()
        for path, array in _arrays(item).items()
    }


def _arrays(item: Any) -> dict[Path, Array]:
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
