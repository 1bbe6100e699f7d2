"""Finds the examples in what a user's collator has returned."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prefetch import _torch
from prefetch._batch import lazy_jax, leaves, tree
from prefetch._batch.types import Array, Batch, Shape

_OBJECT_LEVELS = 2  # How far to look into objects of the user's own classes.


class Axis(NamedTuple):
    """One axis of an array in a batch. A list or a tuple counts as an array of rank one."""

    path: tree.Path
    rank: int
    number: int


def has_plain_rows(batch: Batch, count: int) -> bool:
    """Whether every field has `count` rows, and they share no shorter axis that may be examples."""
    fields = _fields(batch, lambda value: _is_field(value) or isinstance(value, list))
    if any(isinstance(field, list) and not _is_field(field) for field in fields):
        return False
    shapes = [shape for shape in map(_shape, fields) if shape]
    if not shapes or any(shape[0] != count for shape in shapes):
        return False
    return min(set.intersection(*map(set, shapes))) == count


def axis_lengths(batch: Batch) -> dict[Axis, int]:
    lengths: dict[Axis, int] = {}

    def note(value: Any, path: tree.Path) -> Any:
        shape = () if leaves.is_joined(value) else _shape(value)
        for number, length in enumerate(shape):
            lengths[Axis(path, len(shape), number)] = length
        return value

    _map_nodes(note, batch)
    return lengths


def take_along(batch: Batch, axes: set[Axis], sources: Array) -> Batch:
    """The batch with `sources` taken along each of `axes`. An empty array is filled with zeros."""

    def take(value: Any, path: tree.Path) -> Any:
        for number in [axis.number for axis in axes if axis.path == path]:
            shape = list(_shape(value))
            if shape[number]:
                value = _take(value, number, sources)
            elif _is_array(value):
                shape[number] = len(sources)
                value = np.zeros(shape, _as_numpy(value).dtype)
        return value

    return _map_nodes(take, batch)


def same(one: Batch, other: Batch) -> bool:
    return all(_equal(a, b) for a, b in _pairs(one, other))


def same_in_slots(one: Batch, other: Batch, real: Array) -> bool:
    """Whether the fields that have a row for each slot agree in the `real` ones."""
    slots = np.flatnonzero(real)
    for a, b in _pairs(one, other):
        if _shape(a) == _shape(b) and _shape(a)[:1] == real.shape and not leaves.is_joined(a):
            if not _equal(_take(a, 0, slots), _take(b, 0, slots)):
                return False
    return True


class Growth:
    """How a batch differs from one that has its examples in the `real` slots, among fillers."""

    def __init__(self, short: Batch, padded: Batch, real: Array) -> None:
        self._short = short
        self._padded = padded
        self._slots = np.flatnonzero(real)
        self._row_sizes = (len(self._slots), len(real))
        self._grown = [(a, b) for a, b in _pairs(short, padded) if _differ_in_shape(a, b)]

    def is_nothing(self) -> bool:
        return not self._grown

    def only_adds_fillers(self) -> bool:
        # The padding of a `Concat` gives way to the fillers, and its lengths vouch for it.
        known = [(a, b) for a, b in self._grown if not (leaves.is_joined(a) or _torch.is_opaque(a))]
        return all(self._is_in_place(a, b) for a, b in known)

    def is_only_in_rows(self) -> bool:
        return all(self._row_axes(a, b) for a, b in self._grown)

    def moves_rows(self) -> bool:
        """Whether an array has the same rows elsewhere. One that is centred, say, has others."""
        changed = [(a, b) for a, b in self._grown if not self._is_in_place(a, b)]
        return any(_has_every_row(a, b, axis) for a, b in changed for axis in self._row_axes(a, b))

    def extend(self, sources: Array) -> Batch:
        """The short batch, with `sources` taken along each axis of examples."""

        def extended(short: Any, padded: Any) -> Any:
            for axis in self._row_axes(short, padded):
                short = _take(short, axis, sources)
            return short

        return _zip_map(extended, self._short, self._padded)

    def _is_in_place(self, short: Any, padded: Any) -> bool:
        for axis in self._row_axes(short, padded):
            padded = _take(padded, axis, self._slots)
        return _is_prefix(short, padded)

    def _row_axes(self, short: Any, padded: Any) -> list[int]:
        """The axes that have grown, if each has one entry for each example."""
        if len(_shape(short)) != len(_shape(padded)) or leaves.is_joined(short):
            return []
        sizes = list(zip(_shape(short), _shape(padded)))
        grown = [axis for axis, (before, after) in enumerate(sizes) if before != after]
        return grown if all(sizes[axis] == self._row_sizes for axis in grown) else []


def _has_every_row(short: Any, padded: Any, axis: int) -> bool:
    def rows(value: Any) -> list[Any]:
        return [_take(value, axis, np.array([row])) for row in range(_shape(value)[axis])]

    found = rows(padded)
    return all(any(_is_prefix(row, other) for other in found) for row in rows(short))


def _is_field(value: object) -> bool:
    if type(value) is tuple:  # torch's collator gives strings in this form.
        return bool(value) and all(isinstance(each, leaves.TEXT) for each in value)
    return leaves.is_column(value)


def _fields(batch: Batch, is_leaf: Callable[[Any], bool]) -> list[Any]:
    found: list[tuple[tree.Path, Any]] = []
    tree.flatten(batch, is_leaf, found)
    return [field for _, field in found]


def _map_nodes(
    fn: Callable[[Any, tree.Path], Any],
    value: Any,
    path: tree.Path = (),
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


def _pairs(one: Batch, other: Batch) -> list[tuple[Any, Any]]:
    found: list[tuple[Any, Any]] = []

    def note(a: Any, b: Any) -> Any:
        found.append((a, b))
        return a

    _zip_map(note, one, other)
    return found


def _zip_map(
    fn: Callable[[Any, Any], Any], one: Any, other: Any, levels: int = _OBJECT_LEVELS
) -> Any:
    """Applies `fn` to each pair of leaves, and of containers that differ in length or keys."""
    if one is other or _is_array(one) or _torch.is_opaque(one):
        return fn(one, other)
    if isinstance(one, list) and leaves.is_leaf(one) and not isinstance(next(iter(one), 0), list):
        return fn(one, other)
    first = tree.split(one)
    second = tree.split(other)
    if first is None and levels:
        first = tree.split_object(one)
        second = tree.split_object(other)
        levels -= 1
    if first is None or second is None or list(first.keys) != list(second.keys):
        return fn(one, other)
    children = [_zip_map(fn, a, b, levels) for a, b in zip(first.children, second.children)]
    if all(new is old for new, old in zip(children, first.children)):
        return one
    return first.make(children)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") and hasattr(value, "shape")


def _shape(value: Any) -> Shape:
    if _torch.is_opaque(value):
        return ()
    if isinstance(value, list | tuple):
        return (len(value),)
    return tuple(value.shape) if _is_array(value) else ()


def _differ_in_shape(short: Any, padded: Any) -> bool:
    return _torch.is_opaque(short) or _shape(short) != _shape(padded)


def _take(value: Any, axis: int, sources: Array) -> Any:
    """Keeps the kind of container or array, where that can be indexed as NumPy's are."""
    if isinstance(value, list | tuple):
        return type(value)(value[source] for source in sources)
    if not (isinstance(value, np.ndarray) or _torch.is_tensor(value) or lazy_jax.is_array(value)):
        value = np.asarray(value)
    return value[(*[slice(None)] * axis, sources)]


def _is_prefix(short: Any, padded: Any) -> bool:
    if isinstance(short, list | tuple):
        return isinstance(padded, list | tuple) and all(map(same, short, padded))
    if len(_shape(short)) != len(_shape(padded)):
        return False
    return _equal(short, _as_numpy(padded)[tuple(map(slice, _shape(short)))])


def _equal(one: Any, other: Any) -> bool:
    if one is other or _torch.is_opaque(one):
        return True
    if _shape(one) != _shape(other):
        return False
    if isinstance(one, list | tuple):
        return all(map(same, one, other))
    if not _is_array(one) and not isinstance(one, leaves.NUMBERS):
        return (one == other) is True
    a = _as_numpy(one)
    b = _as_numpy(other)
    if a.dtype == object:
        return all(map(same, a.flat, b.flat))
    if a.dtype.kind in "fc":  # A sum may be rounded differently in a batch of another size.
        return bool(np.allclose(a, b, rtol=16 * np.finfo(a.dtype).eps, atol=0, equal_nan=True))
    return bool(np.array_equal(a, b))


def _as_numpy(value: Any) -> Array:
    if lazy_jax.is_key(value):
        value = lazy_jax.module().random.key_data(value)
    return np.asarray(_torch.tensor_to_numpy(value) if _torch.is_tensor(value) else value)
