"""Turns a list of examples into a batch."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np

from prefetch._batch import foreign, leaves, marks, ragged, tree
from prefetch._batch.host_fields import HostColumn
from prefetch._batch.ragged import Concat, Pad
from prefetch._batch.tree import dotted
from prefetch._interop import lazy_jax, pytorch
from prefetch._memory import buffers
from prefetch._memory.memory import LARGE, ORDINARY, Memory, WrappedMemory
from prefetch._types import AnyArray, Array, Batch, DType, Path

Mode = str | Pad | Concat

_LARGE_ROW = 2**14  # Bytes from which an example is worth a copy that releases the GIL.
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

    Numbers and arrays are stacked, in NumPy's common dtype. Strings and other objects
    stay a list. Images must share one mode. What a batch can hold only once must be equal in all
    examples: a static field of a JAX pytree, or an attribute that is not a dataclass's field.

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
        self._modes: dict[str, Mode] = {}
        self._empty_rows: dict[Path, Array | None] = {}
        for key, mode in (guide or {}).items():
            if not isinstance(mode, Mode) or (isinstance(mode, str) and mode not in _MODES):
                raise ValueError(
                    f"Collate got the unknown mode {mode!r} for {key!r}. "
                    f"Use one of {', '.join(map(repr, _MODES))}, a Pad or a Concat."
                )
            self._modes[str(key)] = _MODES[mode] if isinstance(mode, str) else mode

    def __call__(self, examples: Sequence[Any]) -> Batch:
        return collate_into(self, examples, ORDINARY)

    def __repr__(self) -> str:
        return f"Collate({self._modes or ''})"


def collate_into(
    collate: Collate,
    examples: Sequence[Any],
    memory: Memory,
    path: Path = (),
    real: Array | None = None,
) -> Batch:
    """What `collate` gives, written to `memory`. `Concat` joins only the `real` examples."""
    if len(examples) == 0:
        raise ValueError("There are no examples to collate. Pass at least one.")
    if memory.is_for_stack and not tree.has_only_built_ins(examples[0], leaves.is_leaf):
        memory = WrappedMemory(memory)
    return _Collation(collate, memory, real).field(list(examples), path, 0)


def for_bucket(collate: Collate, size: int) -> Collate:
    """A copy in which every `Pad` that has `size` among its sizes pads to at least that."""
    narrowed = copy.copy(collate)
    narrowed._modes = dict(collate._modes)
    for key, mode in collate._modes.items():
        if isinstance(mode, Pad) and size in (sizes := ragged.sizes_of(mode)):
            narrowed._modes[key] = dataclasses.replace(mode, sizes=sizes[sizes.index(size) :])
    return narrowed


class _Collation:
    """One walk over the fields of some examples. `lists` counts the lists around a field."""

    def __init__(self, collate: Collate, memory: Memory, real: Array | None) -> None:
        self._empty_rows = collate._empty_rows
        self._modes = collate._modes
        self._memory = memory
        self._real = real

    def field(self, values: list[Any], path: Path, lists: int) -> Any:
        mode = self._modes.get(dotted(path)) if self._modes else None
        if mode == "skip":
            return HostColumn(values) if lists else leaves.Skipped(values)
        if mode is not None and mode != "stack":
            raise ValueError(
                f"{_field_name(path)} is not an entry of a dict, so there is nowhere to put its "
                "lengths. Make each example a dict."
            )
        if isinstance(values[0], _NUMPY_VALUES):  # The fast path for the usual leaf.
            return self._leaf(values, path, lists)
        first: Any = next((value for value in values if type(value) is not list or value), [])
        node = None if leaves.is_leaf(first) else tree.split(first)
        if node is None:
            return self._leaf(values, path, lists)
        tree.check_depth(path)
        columns = zip(node.keys, _columns(values, node, path))
        if not isinstance(first, Mapping):
            lists += isinstance(first, list)
            return node.make([self.field(column, (*path, key), lists) for key, column in columns])
        entries: dict[Any, Any] = {}
        for key, column in columns:
            for suffix, field in self._entries(column, (*path, key), lists).items():
                if suffix and f"{key}{suffix}" in first:
                    raise ValueError(
                        f"Collating {_field_name((*path, key))} adds '{key}{suffix}', which the "
                        "examples already have. Rename or remove that field."
                    )
                entries[f"{key}{suffix}" if suffix else key] = field
        return tree.of_same_type(first, entries)

    def _leaf(self, values: list[Any], path: Path, lists: int) -> Any:
        mark = marks.of(values[-1])  # The last example is the one that padding rows repeat.
        if mark.padding is not None:
            return marks.put_on_owner(_stack_values(values, path, ORDINARY), mark.stacked(lists))
        made = self._by_device(values, path) if self._memory.is_for_stack else None
        if made is None:
            made = _stack_values(values, path, self._memory)
        if not lists or made is None:
            return made
        return HostColumn(made) if type(made) is list else marks.put(made, mark.stacked(lists))

    def _by_device(self, values: list[Any], path: Path) -> AnyArray | None:
        """Arrays of one shape and dtype, written where a stack's devices will read them."""
        first = values[0]
        if type(first) is not np.ndarray or not first.ndim or not leaves.is_numeric(first.dtype):
            return None
        shape = (len(values), *first.shape)
        pieces = self._memory.empty_pieces(path, shape, first.dtype)
        if pieces is None or set(map(type, values)) != {np.ndarray} or not _are_alike(values):
            return None

        def write(part: slice, out: Array) -> None:
            np.concatenate(values[part], out=out.reshape(-1, *first.shape[1:]))

        pieces.fill(write, self._memory)
        return pieces

    def _entries(self, values: list[Any], path: Path, lists: int) -> dict[str, Any]:
        mode = self._modes.get(dotted(path)) if self._modes else None
        if mode is None or isinstance(mode, str):
            return {"": self.field(values, path, lists)}
        arrays = self._ragged_arrays(values, path)
        if isinstance(mode, Pad):
            entries = ragged.pad(mode, _field_name(path), arrays, self._memory)
            marks.carry(values[-1], entries[""])
        else:
            if self._real is not None:
                arrays = [x if real or not x.ndim else x[:0] for x, real in zip(arrays, self._real)]
            entries = ragged.concat(mode, _field_name(path), arrays, self._memory)
        return {key: marks.put(x, marks.of(x).stacked(lists)) for key, x in entries.items()}

    def _ragged_arrays(self, values: list[Any], path: Path) -> list[Array]:
        """If every value is `[]`, they get the dtype and the further axes of the last batch.

        `_empty_rows` has None for a field that has only been `[]`, and so was taken for int64.
        """
        arrays = _checked_arrays(values, _as_arrays(values, path), path)
        typed = (x for x, each in zip(arrays, values) if x.size or type(each) not in (list, tuple))
        model = next(typed, None)
        if model is None:
            empty = self._empty_rows.setdefault(path, None)
            return arrays if empty is None else [empty] * len(arrays)
        was_guessed = self._empty_rows.get(path, model) is None
        if was_guessed and (model.ndim != 1 or model.dtype not in (np.int32, np.int64)):
            raise ValueError(
                f"{_field_name(path)} was [] in every example of an earlier batch, which became "
                f"int64, but is now {model.dtype}{list(model.shape)}. In place of [], give "
                f"np.zeros({(0, *model.shape[1:])}, '{model.dtype}')."
            )
        self._empty_rows[path] = np.zeros((0, *model.shape[1:]), model.dtype)
        return arrays


def varying_fields(collate_fn: object) -> list[str]:
    """The keys to which `collate_fn`, if it is a `Collate`, may give more than one shape."""
    modes = collate_fn._modes.items() if isinstance(collate_fn, Collate) else ()
    sized = {key: mode for key, mode in modes if isinstance(mode, Pad | Concat)}
    return [key for key, mode in sized.items() if len(ragged.sizes_of(mode)) != 1]


def _columns(values: list[Any], first: tree.Node, path: Path) -> list[list[Any]]:
    """Each child of `first`, across all the examples."""
    kind = type(values[0])
    is_one_kind = countOf(map(type, values), kind) == len(values)
    # Two fast paths. If they fail, the loop below names the key.
    if is_one_kind and kind is tuple:
        with contextlib.suppress(ValueError):
            return list(map(list, zip(*values, strict=True)))
    if is_one_kind and kind is dict and countOf(map(len, values), len(first.keys)) == len(values):
        with contextlib.suppress(KeyError):
            return [list(map(itemgetter(key), values)) for key in first.keys]
    nodes = []
    rows = []
    for i, value in enumerate(values):
        node = tree.split(value)
        if node is None:
            raise ValueError(
                f"{_field_name(path)} is {type(value).__name__} in example {i}, but a container in "
                f"others. Give every example the same structure, or {_keep_as_list(path)}."
            )
        nodes.append(node)
        rows.append(dict(zip(node.keys, node.children)))
        for key in rows[i].keys() ^ rows[0].keys():
            has, lacks = (0, i) if key in rows[0] else (i, 0)
            raise ValueError(
                f"{_field_name((*path, key))} is in example {has} but missing from example "
                f"{lacks}. Give every example the same fields, with a default where there is no "
                f"value, or {_keep_as_list(path)}."
            )
    tree.check_constants(values, nodes, _field_name(path), "example")
    return [[row[key] for row in rows] for key in first.keys]


def _as_arrays(values: list[Any], path: Path) -> list[AnyArray | None]:
    foreign.check_examples(values, _field_name(path))
    return [leaves.as_array(list(x) if type(x) is tuple else x, path) for x in values]


def _checked_arrays(values: list[Any], found: list[AnyArray | None], path: Path) -> list[Array]:
    arrays = []
    for i, (value, array) in enumerate(zip(values, found)):
        if array is None:
            raise ValueError(
                f"{_field_name(path)} is {type(value).__name__} in example {i}, where numbers are "
                f"needed. Give it numbers in every example, or {_keep_as_list(path)}."
            )
        # `[]` is float to NumPy, but a batch with no tokens at all must not change dtype.
        no_dtype = not array.size and isinstance(value, list | tuple)
        arrays.append(np.asarray(array, np.int64 if no_dtype else None))
    return arrays


def _field_name(path: Path) -> str:
    return f"Field {dotted(path)!r}" if path else "The data"


def _keep_as_list(path: Path) -> str:
    collator = f"Collate({{{dotted(path)!r}: 'skip'}})" if path else "list"
    return f"keep it as a list with collate_fn={collator}"


def _stack_values(values: list[Any], path: Path, memory: Memory) -> Any:
    """One array, or the list itself if it holds no numbers."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and (stacked := _stack_alike(values, memory)) is not None:
        return stacked
    if kinds == {type(None)}:
        return None
    if all(issubclass(kind, leaves.NUMBERS) for kind in kinds):
        return leaves.from_numbers(values, path)
    if leaves.are_text_or_dates(kinds):
        return values
    if lazy_jax.is_key(values[0]):
        return lazy_jax.in_place(lambda *keys: lazy_jax.module().numpy.stack(keys), *values)
    if kinds == {np.ndarray} and all(map(leaves.is_numeric, {x.dtype for x in values})):
        arrays = values
    else:
        found = _as_arrays(values, path)
        given = [array for array, x in zip(found, values) if type(x) is not list or x]
        if given and all(array is None for array in given):
            return values
        arrays = _checked_arrays(values, found, path)
    _check_shapes(arrays, path)
    return _stack_arrays(arrays, ragged.common_dtype(_field_name(path), arrays), memory)


def _stack_alike(values: list[Any], memory: Memory) -> Array | None:
    """The fast path, in half of `np.stack`'s time: small values of one dtype and shape."""
    first = values[0]
    if isinstance(first, np.generic) and first.dtype.kind in "biufc":
        return np.fromiter(values, first.dtype, len(values))
    if pytorch.is_plain_tensor(first) and first.nbytes < _LARGE_ROW:
        return pytorch.stack_tensors(values, memory.empty)
    if type(first) is not np.ndarray or first.dtype.kind not in "biufc":
        return None
    if not first.size or not _are_tiny(values, memory) or not _are_alike(values):
        return None
    try:
        return np.ndarray((len(values), *first.shape), first.dtype, bytearray().join(values))
    except (TypeError, ValueError):  # One is strided, or has a dtype with no buffer format.
        return None


def _are_alike(arrays: list[Array]) -> bool:
    dtypes = countOf(map(attrgetter("dtype"), arrays), arrays[0].dtype)
    return dtypes == countOf(map(attrgetter("shape"), arrays), arrays[0].shape) == len(arrays)


def _are_tiny(arrays: list[Array], memory: Memory) -> bool:
    """Whether the arrays are too small to gain from pooled memory or copy threads."""
    first = arrays[0]
    if first.nbytes >= _LARGE_ROW or buffers.buffer_of(first) is not None:
        return False
    return not memory.feeds_device or first.nbytes * len(arrays) < LARGE


def _stack_arrays(arrays: list[Array], dtype: DType, memory: Memory) -> Array:
    """The arrays have one shape."""
    if (in_place := buffers.stack_in_place(arrays)) is not None:
        return in_place
    shape = arrays[0].shape
    if not shape or not arrays[0].size or _are_tiny(arrays, memory):
        return np.array(arrays, dtype)
    stacked = memory.empty((len(arrays), *shape), dtype)

    def stack_part(part: slice) -> None:
        # `np.stack` would loop in Python.
        np.concatenate(arrays[part], out=stacked[part].reshape(-1, *shape[1:]), casting="unsafe")

    memory.share(stack_part, len(arrays), stacked.nbytes)
    return stacked


def _check_shapes(arrays: list[Any], path: Path) -> None:
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            code = f"collate_fn=Collate({{{dotted(path)!r}: {{}}}})"
            if not path or type(path[-1]) is not str:
                code = "dicts as examples, with this as 'x', and collate_fn=Collate({'x': {}})"
            raise ValueError(
                f"{_field_name(path)} has shape {arrays[0].shape} in example 0 and {array.shape} "
                f"in example {i}, so it cannot be stacked. {ragged.padding_advice(arrays, code)}"
            )
