"""Copies an item more deeply than a snapshot does: every array in it, or all of it."""

import array
import collections
import copy
from typing import Any, TypeVar

import numpy as np

from prefetch._batch import leaves, marks, tree
from prefetch._interop import lazy_jax, pytorch

T = TypeVar("T")

_MOST_LEVELS = 16  # Inside an object, which may refer to half of the program.


def copy_arrays(item: T) -> T:
    """`item` with new containers, and its own copy of each array that could be overwritten.

    An object of any other class is copied only if there is an array among its attributes.
    """
    if type(item) is np.ndarray:
        return _copy_leaf(item)  # type: ignore[no-any-return]
    return leaves.map_leaves(_copy_leaf, item)  # type: ignore[no-any-return]


def copy_whole(item: T) -> T:
    """Like `copy_arrays`, but it shares nothing that can be copied."""
    return leaves.map_leaves(_copy_all_of_leaf, item)  # type: ignore[no-any-return]


def _copy_all_of_leaf(leaf: object) -> object:
    copied = copy_arrays(leaf)
    if not _may_share_parts(leaf, copied):
        return copied
    try:
        return copy.deepcopy(leaf)
    except (TypeError, copy.Error):  # It holds a lock or a file.
        return copied


def _may_share_parts(leaf: object, copied: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return bool(leaf.dtype.hasobject)
    if isinstance(leaf, list):
        return isinstance(leaf, leaves.Skipped)
    return copied is leaf or hasattr(leaf, "__dict__")


def _copy_leaf(value: Any) -> Any:
    if isinstance(value, leaves.Skipped):
        return type(value)(map(copy_arrays, value))
    if isinstance(value, list):
        is_flat = type(value) is list and not set(map(type, value)) & {list, tuple}
        return value.copy() if is_flat else copy.deepcopy(value)
    return _copy_within(value, {}, _MOST_LEVELS)


def _copy_within(value: Any, seen: dict[int, tuple[object, object]], levels: int) -> Any:
    """`value` itself, if there is no array in it."""
    if value is None or isinstance(value, (*leaves.NUMBERS, *leaves.TEXT)) or not levels:
        return value
    if id(value) not in seen:
        seen[id(value)] = (value, value)  # A cycle leads back to the original.
        seen[id(value)] = (value, _copy_unseen(value, seen, levels))
    return seen[id(value)][1]


def _copy_unseen(value: Any, seen: dict[int, tuple[object, object]], levels: int) -> Any:
    if isinstance(value, np.ndarray):
        copied = marks.carry(value, value.copy())
        if value.dtype == object:
            for index, element in np.ndenumerate(value):
                copied[index] = _copy_within(element, seen, levels - 1)
        return copied
    if pytorch.is_tensor(value):
        return value.clone()
    if lazy_jax.is_array(value):
        return marks.carry(value, value.copy())  # On CPU it may share a NumPy buffer.
    if isinstance(value, memoryview):
        return np.array(value).data
    if isinstance(value, bytearray | array.array | np.void) or hasattr(type(value), "__array__"):
        return copy.deepcopy(value)
    node = _split(value)
    if node is None:
        return value
    children = [_copy_within(child, seen, levels - 1) for child in node.children]
    if all(new is old for new, old in zip(children, node.children)):
        return value
    return node.make(children)


def _split(value: object) -> tree.Node | None:
    if isinstance(value, collections.deque):
        maxlen = value.maxlen
        return tree.Node(range(len(value)), list(value), lambda new: collections.deque(new, maxlen))
    if isinstance(value, dict | list | tuple | collections.UserDict):
        return tree.split(value)
    return tree.split_object(value)
