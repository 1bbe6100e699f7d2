"""Copies an item more deeply than a snapshot does: every array in it, or all of it."""

import array
import collections
import contextlib
import copy
import operator
from typing import Any

import numpy as np

from prefetch._batch import leaves, marks, tree
from prefetch._interop import lazy_jax, pytorch

_MOST_LEVELS = 16  # Inside an object, which may refer to half of the program.


def copy_arrays(item: Any) -> Any:
    """`item` with new containers, and its own copy of each array that could be overwritten.

    An object of any other class is copied only if there is an array among its attributes.
    """
    return _copy_leaf(item) if type(item) is np.ndarray else leaves.map_leaves(_copy_leaf, item)


def copy_whole(item: Any) -> Any:
    """Like `copy_arrays`, but it shares nothing that can be copied."""
    return leaves.map_leaves(_copy_all_of_leaf, item)


def _copy_all_of_leaf(leaf: object) -> object:
    is_numeric = isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject
    # A deep copy of a tensor would copy all of the storage that it is a view of.
    is_array = is_numeric or lazy_jax.is_array(leaf) or pytorch.is_plain_tensor(leaf)
    if not is_array and type(leaf) is not list:
        with contextlib.suppress(TypeError, copy.Error):  # It holds a lock or a file.
            return copy.deepcopy(leaf)
    return _copy_leaf(leaf)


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
    if isinstance(value, np.ndarray) or lazy_jax.is_array(value):  # On CPU it may view NumPy's.
        copied = marks.carry(value, value.copy())
        if isinstance(value, np.ndarray) and value.dtype == object:
            for index, element in np.ndenumerate(value):
                copied[index] = _copy_within(element, seen, levels - 1)
        return copied
    if pytorch.is_tensor(value):
        return value.clone()
    if isinstance(value, memoryview):
        return np.array(value).data
    if isinstance(value, bytearray | array.array | np.void) or hasattr(type(value), "__array__"):
        return copy.deepcopy(value)
    node = _split(value)
    if node is None:
        return value
    children = [_copy_within(child, seen, levels - 1) for child in node.children]
    return value if all(map(operator.is_, children, node.children)) else node.make(children)


def _split(value: object) -> tree.Node | None:
    if isinstance(value, collections.deque):
        maxlen = value.maxlen
        return tree.Node(range(len(value)), list(value), lambda new: collections.deque(new, maxlen))
    if isinstance(value, dict | list | tuple | collections.UserDict):
        return tree.split(value)
    return tree.split_object(value)
