"""The parts of a batch that stay on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from prefetch._batch import leaves, marks, tree
from prefetch._interop import lazy_jax
from prefetch._types import Array, Batch, Path

_NOTHING = object()
_SCALARS = (*leaves.NUMBERS, *leaves.TEXT)


class HostColumn(leaves.Skipped):
    """A host field that lies in a collated list, which shows that list to be one of fields."""


def split_host_fields(batch: Batch) -> tuple[Batch, Batch]:
    """Splits a batch into what a compiled step can take, and the rest.

    Examples:
        >>> prefetch.split_host_fields({"x": np.array([7, 8]), "name": ["a", "b"]})
        ({'x': array([7, 8])}, {'name': ['a', 'b']})

    Returns:
        `(arrays, host)`. A mapping's entries go to one or the other, and to both only if they
        hold some of each. Any other container keeps its shape, with None in the gaps. A scalar
        is a host field unless it is a JAX array. So is an array that `on_host` has named.
    """
    arrays, host = _split(batch, ())
    return _or_empty(arrays, batch), _or_empty(host, batch)


def _split(value: Any, path: Path) -> tuple[Any, Any]:
    node = None if leaves.is_column(value) else tree.split(value)
    if node is None:
        if isinstance(value, leaves.OnHost):
            return _NOTHING, value
        array = value if lazy_jax.is_array(value) else leaves.array_with_rows(value, path)
        return (_NOTHING, value) if array is None else (array, _NOTHING)
    tree.check_depth(path)
    halves = [_split(child, (*path, key)) for key, child in zip(node.keys, node.children)]
    if all(array is _NOTHING for array, _ in halves):
        return _NOTHING, value
    arrays = _join(value, node, [array for array, _ in halves])
    if isinstance(arrays, Mapping) and not lazy_jax.is_container(arrays):
        arrays = dict(arrays)
    return arrays, _join(value, node, [host for _, host in halves])


def _join(original: object, node: tree.Node, children: list[Any]) -> Any:
    if all(child is _NOTHING for child in children):
        return _NOTHING
    if isinstance(original, Mapping):
        entries = zip(node.keys, children)
        return tree.like(original, [entry for entry in entries if entry[1] is not _NOTHING])
    return node.make([None if child is _NOTHING else child for child in children])


def _or_empty(half: Any, batch: Batch) -> Any:
    if half is not _NOTHING:
        return half
    return {} if isinstance(batch, Mapping) else None


def has_host_rows(value: Any) -> bool:
    """Whether `value` is a host field that may have an entry for each example."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and not leaves.is_numeric(value.dtype)
    if type(value) is tuple:
        return all(isinstance(element, leaves.TEXT) for element in value)
    if isinstance(value, list) and not is_list_of_fields(value):
        fields, _ = tree.flatten(value, leaves.is_column)
        has_arrays = any(isinstance(field, leaves.OnHost) for field in fields.values())
        return not has_arrays and _split(value, ())[0] is _NOTHING
    if value is None or isinstance(value, type) or leaves.is_leaf(value):
        return False
    return hasattr(value, "__array__") and np.ndim(value) > 0 and leaves.as_array(value) is None


def is_list_of_fields(value: Any) -> bool:
    """Whether collation made this list of the examples' lists. Any other list holds rows."""
    return type(value) is list and _holds_collated(value, 0)


def _holds_collated(value: Any, lists: int) -> bool:
    if isinstance(value, leaves.Skipped):
        return lists == 1 and type(value) in (HostColumn, leaves.Stacked)
    if isinstance(value, list):
        lists += 1
        if lists > tree.MAX_DEPTH or not value or isinstance(value[0], _SCALARS):
            return False
    node = None if isinstance(value, (np.ndarray, *_SCALARS)) else tree.split(value)
    if node is None:
        return marks.of(value).lists >= (lists,)
    return any(_holds_collated(child, lists) for child in node.children)


def keep_host_rows(field: Any, keep: Array) -> Any:
    """The entries of a host field for which the row mask `keep` is true.

    The field may stop short of the padding. If it does not line up with the mask, it is left alone.
    """
    if isinstance(field, leaves.Stacked) and keep.ndim == 2 and len(field) == len(keep):
        if all(map(has_host_rows, field)):
            return [x for each, row in zip(field, keep) for x in keep_host_rows(each, row)]
    if isinstance(field, np.ndarray) and field.shape[: keep.ndim] == keep.shape:
        return field[keep]
    own, beyond = np.split(keep.ravel(), [len(field)])
    if len(own) < len(field) or beyond.any() or own.all():
        return field
    if not isinstance(field, list | tuple):
        return np.asarray(field)[own]
    return type(field)(entry for entry, is_kept in zip(field, own) if is_kept)
