"""Looks at what a user's collator has returned, whose examples may lie along any axis."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from prefetch._batch import leaves, tree
from prefetch._interop import lazy_jax, pytorch
from prefetch._types import Array, Batch, Path, Shape

_OBJECT_LEVELS = 2  # How far to look into objects of the user's own classes.
_MOST_LEVELS = 8  # A value may contain itself.

Fields = dict[Path, Any]


class Axis(NamedTuple):
    """One axis of an array in a batch. A list or a tuple counts as an array of rank one."""

    path: Path
    rank: int
    number: int


def fields_of(batch: Batch) -> Fields:
    """Every array, list and tuple, less those that `Concat` joined."""
    fields: Fields = {}

    def note(value: Any, path: Path) -> Any:
        if shape_of(value) and not leaves.is_joined(value):
            fields[path] = value
        return value

    _map_nodes(note, batch)
    return fields


def has_joined_field(batch: Batch) -> bool:
    """Whether it has one that `Concat` joined or torch packed, whose rows cannot be moved."""
    found: list[object] = []

    def note(value: Any, path: Path) -> Any:
        if leaves.is_joined(value) or pytorch.is_opaque(value):
            found.append(value)
        return value

    _map_nodes(note, batch)
    return bool(found)


def axis_lengths(fields: Fields) -> dict[Axis, int]:
    shapes = {path: shape_of(field) for path, field in fields.items()}
    return {
        Axis(path, len(shape), number): length
        for path, shape in shapes.items()
        for number, length in enumerate(shape)
    }


def take_along(batch: Batch, axes: set[Axis], sources: Array) -> Batch:
    """The batch with `sources` taken along each of `axes`. An empty array is filled with zeros."""

    def take(value: Any, path: Path) -> Any:
        for number in [axis.number for axis in axes if axis.path == path]:
            shape = list(shape_of(value))
            if shape[number]:
                value = _take(value, number, sources)
            elif _is_array(value):
                shape[number] = len(sources)
                value = np.zeros(shape, as_numpy(value).dtype)
        return value

    return _map_nodes(take, batch)


def content(value: Any, levels: int = _MOST_LEVELS) -> Hashable:
    """Equal for values that hold the same data. An object of another class equals only itself."""
    if isinstance(value, np.ndarray | np.generic) or _is_in_memory(value):
        array = as_numpy(value)
        data = content(array.tolist(), levels) if array.dtype == object else hash(array.tobytes())
        return array.shape, data
    if isinstance(value, (*leaves.NUMBERS, *leaves.TEXT)):
        return repr(value)  # NaN is not equal to itself.
    node = tree.split(value) if levels else None
    if node is None:
        return id(value)
    return tuple(content(child, levels - 1) for child in node.children)


def is_inside(path: Path, others: set[Path]) -> bool:
    return any(path[:end] in others for end in range(len(path)))


def shape_of(value: Any) -> Shape:
    if pytorch.is_opaque(value):
        return ()
    if isinstance(value, list | tuple):
        return (len(value),)
    return tuple(value.shape) if _is_array(value) else ()


def as_numpy(field: Any) -> Array:
    """A list or a tuple becomes an array of objects, with one axis."""
    if isinstance(field, list | tuple):
        return np.fromiter(field, object, len(field))
    if not lazy_jax.is_array(field):
        return np.asarray(pytorch.tensor_to_numpy(field) if pytorch.is_tensor(field) else field)
    jax = lazy_jax.module()
    with jax.transfer_guard("allow"):
        return np.asarray(jax.random.key_data(field) if lazy_jax.is_key(field) else field)


def _map_nodes(
    fn: Callable[[Any, Path], Any],
    value: Any,
    path: Path = (),
    levels: int = _OBJECT_LEVELS,
) -> Any:
    """Applies `fn` to every leaf and then to its container, with the path of each."""
    if _is_array(value) or leaves.is_leaf(value):
        return fn(value, path)
    node = tree.split(value)
    if node is None and levels:
        node = tree.split_object(value)
        levels -= 1
    if node is not None:
        tree.check_depth(path)
        pairs = zip(node.keys, node.children)
        children = [_map_nodes(fn, child, (*path, key), levels) for key, child in pairs]
        if any(new is not old for new, old in zip(children, node.children)):
            value = node.make(children)
    return fn(value, path)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") and hasattr(value, "shape")


def _is_in_memory(value: object) -> bool:
    return pytorch.is_tensor(value) or lazy_jax.is_array(value)


def _take(value: Any, axis: int, sources: Array) -> Any:
    """Keeps the kind of container or array, where that can be indexed as NumPy's are."""
    if isinstance(value, list | tuple):
        return type(value)(value[source] for source in sources)
    if not (isinstance(value, np.ndarray) or _is_in_memory(value)):
        value = np.asarray(value)
    return value[(*[slice(None)] * axis, sources)]
