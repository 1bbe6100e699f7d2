"""Turns a list of examples into a batch."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from operator import countOf
from typing import Any, TypeGuard

import numpy as np

from prefetch._batch import leaves, ragged, tree
from prefetch._batch.fields import dotted, field_name, numpy_arrays, stack_values
from prefetch._batch.ragged import Concat, Pad
from prefetch._batch.tree import has_only_built_ins
from prefetch._memory import stack_memory
from prefetch._memory.memory import ORDINARY, Memory
from prefetch._memory.pieces import Pieces
from prefetch._types import Array, Batch, Path

Mode = str | Pad | Concat

_NUMPY_VALUES = (np.ndarray, np.generic)
_MODES: dict[str, Mode] = {
    "stack": "stack",
    "skip": "skip",
    "pad": Pad(),
    "pad2d": Pad(axes=(0, 1)),
    "padimage": Pad(axes=(1, 2)),
    "concat": Concat(),
}


class Collate:
    """Called on a list of examples, gives a batch of the same structure.

    Examples:
        >>> prefetch.Collate()([{"x": [1, 2], "id": "a"}, {"x": [3, 4], "id": "b"}])
        {'x': array([[1, 2],
               [3, 4]]), 'id': ['a', 'b']}

    Numbers and arrays are stacked, in a dtype that holds them all. Strings and other objects
    stay a list. Images must share one mode. Of a dataclass only the fields are collated: any other
    attribute is the first example's, with a warning if the examples differ in it. The static fields
    of a type that is registered with JAX must be the same in every example.

    Args:
        guide: Maps a key, dotted when nested, to `"stack"`, `"skip"` (keep a list on the host),
            `"pad"`, `"pad2d"` (axes 0 and 1), `"padimage"` (axes 1 and 2), `"concat"`, a `Pad`
            or a `Concat`. Keys that the examples lack are ignored.
    """

    def __init__(self, guide: Mapping[Any, Mode] | None = None) -> None:
        if not isinstance(guide, Mapping | None):
            raise TypeError(
                f"guide must map keys to modes, not be a {type(guide).__name__}. "
                "To collate examples, write Collate()(examples)."
            )
        self._guide: dict[str, Mode] = {}
        self._empty_lists = _EmptyLists()
        for key, mode in (guide or {}).items():
            if not isinstance(mode, Mode) or (isinstance(mode, str) and mode not in _MODES):
                raise ValueError(
                    f"The guide gives {key!r} the unknown mode {mode!r}. "
                    f"Use one of {', '.join(map(repr, _MODES))}, a Pad or a Concat."
                )
            self._guide[str(key)] = _MODES[mode] if isinstance(mode, str) else mode

    def __call__(self, examples: Sequence[Any]) -> Batch:
        return collate_into(self, examples, ORDINARY)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_empty_lists": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _empty_lists=_EmptyLists())

    def __repr__(self) -> str:
        return f"Collate({self._guide or ''})"


def collate_into(
    collate: Collate, examples: Sequence[Any], memory: Memory, path: Path = ()
) -> Batch:
    """What `collate` gives, with its arrays written to `memory`."""
    if len(examples) == 0:
        raise ValueError("There are no examples to collate. Pass at least one.")
    if stack_memory.is_for_stack(memory) and not has_only_built_ins(examples[0], leaves.is_leaf):
        memory = stack_memory.without_pieces(memory)
    return _Collation(collate._guide, collate._empty_lists, memory).field(list(examples), path)


def is_library_collator(fn: object) -> TypeGuard[Collate]:
    """Whether `fn` is known to keep the order of its examples, and to make only new arrays."""
    return type(fn) is Collate


class _EmptyLists:
    """`[]` has no dtype or shape of rows. This warns once a batch of them is seen to be odd."""

    def __init__(self) -> None:
        self._all_empty: dict[Path, str] = {}
        self._unlike: dict[Path, str] = {}

    def note(self, path: Path, values: list[Any], field: Array, ndim: int) -> None:
        if all(isinstance(value, list | tuple) and not value for value in values):
            seen = self._all_empty
        elif field.ndim != ndim or field.dtype not in (np.int32, np.int64):
            seen = self._unlike
        else:
            return
        if path in seen:
            return
        seen[path] = f"{field.dtype}{list(field.shape)}"
        if path in self._all_empty and path in self._unlike:
            warnings.warn(
                f"{field_name(path)} is {self._all_empty[path]} in a batch where every example "
                f"has [], and {self._unlike[path]} in another. In place of [], give an empty "
                "array of the same dtype and rows, such as np.zeros((0, 4), np.float32).",
                RuntimeWarning,
                stacklevel=2,
            )


class _Collation:
    """One walk over the fields of some examples."""

    def __init__(self, guide: Mapping[str, Mode], empty_lists: _EmptyLists, memory: Memory) -> None:
        self._empty_lists = empty_lists
        self._guide = guide
        self._memory = memory
        self._is_for_stack = stack_memory.is_for_stack(memory)

    def _mode(self, path: Path) -> Mode | None:
        return self._guide.get(dotted(path)) if self._guide else None

    def field(self, values: list[Any], path: Path) -> Any:
        mode = self._mode(path)
        if mode == "skip":
            return leaves.Skipped(values)
        if isinstance(mode, Pad | Concat):
            raise ValueError(
                f"{field_name(path)} is not an entry of a dict, so there is nowhere to put its "
                "lengths. Make each example a dict."
            )
        if isinstance(values[0], _NUMPY_VALUES):  # The usual leaf, at a fraction of the cost.
            if self._is_for_stack and (by_device := self._by_device(values, path)) is not None:
                return by_device
            return stack_values(values, path, self._memory)
        first: Any = next((value for value in values if type(value) is not list or value), [])
        node = None if leaves.is_leaf(first) else tree.split(first)
        if node is None:
            return stack_values(values, path, self._memory)
        tree.check_depth(path)
        columns = _columns(values, node, path)
        if not isinstance(first, Mapping):
            tree.warn_of_attributes(values, field_name(path), "example")
            return node.make([self.field(c, (*path, k)) for k, c in zip(node.keys, columns)])
        entries: dict[Any, Any] = {}
        for key, column in zip(node.keys, columns):
            for suffix, field in self._entries(column, (*path, key)).items():
                if suffix and f"{key}{suffix}" in first:
                    raise ValueError(
                        f"Collating {field_name((*path, key))} adds '{key}{suffix}', which the "
                        "examples already have. Rename or remove that field."
                    )
                entries[f"{key}{suffix}" if suffix else key] = field
        return tree.of_same_type(first, entries)

    def _by_device(self, values: list[Any], path: Path) -> Pieces | None:
        """Arrays of one shape and dtype, written where a stack's devices will read them."""
        first = values[0]
        if not first.ndim or not leaves.is_numeric(first.dtype):
            return None
        shape = (len(values), *first.shape)
        pieces = stack_memory.empty_pieces(self._memory, path, shape, first.dtype)
        if pieces is None or not all(_is_like(value, first) for value in values):
            return None

        def write(part: slice, out: Array) -> None:
            np.concatenate(values[part], out=out.reshape(-1, *first.shape[1:]))

        pieces.fill(write, self._memory)
        return pieces

    def _entries(self, values: list[Any], path: Path) -> dict[str, Any]:
        mode = self._mode(path)
        if not isinstance(mode, Pad | Concat):
            return {"": self.field(values, path)}
        arrays = numpy_arrays(values, path)
        if isinstance(mode, Pad):
            entries = ragged.pad(mode, field_name(path), arrays, self._memory)
        else:
            entries = ragged.concat(mode, field_name(path), arrays, self._memory)
        self._empty_lists.note(path, values, entries[""], 2 if isinstance(mode, Pad) else 1)
        return entries


def _is_like(value: object, first: Array) -> bool:
    return type(value) is np.ndarray and value.shape == first.shape and value.dtype == first.dtype


def varying_fields(collate_fn: object) -> list[str]:
    """The keys to which `collate_fn`, if it is a `Collate`, may give more than one shape."""
    if not isinstance(collate_fn, Collate):
        return []
    modes = collate_fn._guide.items()
    sized = {key: mode for key, mode in modes if isinstance(mode, Pad | Concat)}
    return [key for key, mode in sized.items() if len(ragged.sizes_of(mode)) != 1]


def _columns(values: list[Any], first: tree.Node, path: Path) -> list[list[Any]]:
    """Each child of `first`, across all the examples."""
    kind = type(values[0])
    is_one_kind = countOf(map(type, values), kind) == len(values)
    # Where these fail, the slow way names the key.
    if is_one_kind and kind is tuple:
        with contextlib.suppress(ValueError):
            return list(map(list, zip(*values, strict=True)))
    if is_one_kind and kind is dict and countOf(map(len, values), len(first.keys)) == len(values):
        with contextlib.suppress(KeyError):
            return [[value[key] for value in values] for key in first.keys]
    nodes = []
    rows = []
    for i, value in enumerate(values):
        node = tree.split(value)
        if node is None:
            raise ValueError(
                f"{field_name(path)} is {type(value).__name__} in example {i}, but a container in "
                "others. Give every example the same structure, or collate it with 'skip'."
            )
        nodes.append(node)
        rows.append(dict(zip(node.keys, node.children)))
        for key in rows[i].keys() ^ rows[0].keys():
            has = 0 if key in rows[0] else i
            lacks = i - has
            raise ValueError(
                f"{field_name((*path, key))} is in example {has} but missing from example {lacks}. "
                "Give every example the same fields, with a default where there is no value."
            )
    tree.check_static(nodes, field_name(path), "example")
    return [[row[key] for row in rows] for key in first.keys]
