"""Decides what in a batch is structure, what is an array, and what stays on the host."""

import datetime
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from prefetch._batch import foreign, tree
from prefetch._interop import dlpack, lazy_jax, pytorch
from prefetch._memory.pieces import Pieces
from prefetch._types import AnyArray, Array, Batch, DType, Path

NUMBERS = (int, float, complex, np.number, np.bool_)
TEXT = (str, bytes)
_TEXT_OR_DATES = (*TEXT, np.datetime64, datetime.date)


class Skipped(list[Any]):
    """The values of a field collated with `"skip"`: a host field, whatever they are."""


class Stacked(Skipped):
    """A host field of a stack: its value in each of the batches."""


class Weak(np.ndarray[Any, Any]):
    """A Python number, which takes its precision from the arrays that it meets."""


class OnHost(np.ndarray[Any, Any]):
    """An array that `on_host` has kept off the devices. What is computed from it is a plain one."""

    def __array_wrap__(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        return array[()] if array.ndim == 0 else array


class Ragged(np.ndarray[Any, Any]):
    """A field joined by `Concat`. Along `axis` lie `groups` blocks of rows, not examples."""

    groups = 1
    axis = 0

    @staticmethod
    def of(array: Array, groups: int, axis: int = 0) -> "Ragged":
        ragged = array.view(Ragged)
        ragged.groups = groups
        ragged.axis = axis
        return ragged

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Ragged.of, (np.asarray(self), self.groups, self.axis)

    def __array_finalize__(self, original: Any) -> None:
        self.groups = getattr(original, "groups", 1)
        self.axis = getattr(original, "axis", 0)
        if self.axis and self.ndim < original.ndim:  # One batch of a stack.
            self.axis -= 1

    def __array_wrap__(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        # A reduction gives a scalar, as it does on a plain array.
        return array[()] if array.ndim == 0 else super().__array_wrap__(array, *args, **kwargs)


class Leaf(NamedTuple):
    """An array of a batch, and where it is."""

    path: Path
    array: AnyArray
    root: str = "batch"

    @property
    def name(self) -> str:
        return tree.describe(self.path, self.root)


def is_leaf(value: object) -> bool:
    """Whether `value` is one field of an example, even if it is a container."""
    if isinstance(value, (np.ndarray, Skipped, Pieces)):
        return True
    if isinstance(value, list):
        return _holds_only(NUMBERS, value) or _holds_only(TEXT, value)
    return type(value) is not dict and (lazy_jax.is_array(value) or pytorch.is_opaque(value))


def is_column(value: object) -> bool:
    """`is_leaf`, for a batch rather than an example."""
    return is_leaf(value) or foreign.is_images(value)


class Arrays:
    """Flattens a batch into its arrays, and rebuilds it with new ones.

    Args:
        batch: It must hold an array.
        root: What errors call it.
        for_jax: Whether to rebuild as dicts the mappings that JAX cannot look into.
        by_dlpack: Whether other libraries' arrays on a GPU stay there, as JAX arrays.
        scalars: The paths at which a number counts as an array.
        is_field: Whether a value is one field, even if it is a container.

    Attributes:
        is_flat: Whether the batch is a dict or a tuple of plain NumPy arrays.
        leaves: The arrays.
        fields: By path, each array as a `Leaf` and each host field as it is.
    """

    def __init__(
        self,
        batch: Batch,
        root: str = "batch",
        *,
        for_jax: bool = False,
        by_dlpack: bool = False,
        scalars: Collection[Path] = (),
        is_field: tree.IsLeaf = is_column,
    ) -> None:
        flat = _split_if_flat(batch)
        self.is_flat = flat is not None
        if flat is not None:
            self._build: tree.Rebuild = flat.make
            self.leaves = [Leaf((key,), x, root) for key, x in zip(flat.keys, flat.children)]
            self.fields: dict[Path, Any] = {leaf.path: leaf for leaf in self.leaves}
            return
        self.fields, self._build = tree.flatten(batch, is_field, for_jax)
        for path, value in self.fields.items():
            array = array_with_rows(value, path, by_dlpack)
            if array is None and path in scalars:
                array = _scalar(value, path)
            if array is not None:
                self.fields[path] = Leaf(path, array, root)
        self.leaves = [field for field in self.fields.values() if type(field) is Leaf]
        if not self.leaves:
            seen = [f"{tree.describe(p, root)}: {type(x).__name__}" for p, x in self.fields.items()]
            raise ValueError(
                f"The {root} holds no array (found {', '.join(seen[:5]) or 'nothing'}). Scalars "
                "and strings stay on the host. Stack examples with batch(), or use np.asarray."
            )

    def check_keys(self, argument: str, keys: Iterable[object]) -> None:
        """Fails unless each of `keys`, dotted when nested, leads to some field."""
        known = {key for path in self.fields for key in tree.keys_to(path)}
        for key in keys:
            if str(key) not in known:
                raise ValueError(
                    f"{argument} names {key!r}, but the batch has the keys {sorted(known)[:50]}."
                )

    def check_placeable(self, on_host: Collection[str]) -> None:
        """Raises if a container of numbers would stay on the host, and `on_host` omits it."""
        for path, value in self.fields.items():
            if isinstance(value, (Leaf, list)) or any(x in on_host for x in tree.keys_to(path)):
                continue
            if advice := foreign.how_to_convert(value, path):
                raise TypeError(
                    f"{tree.describe(path)} is a {type(value).__name__}, which cannot be placed on "
                    f"a device. {advice}. To keep it on the host, name its key in on_host."
                )

    def rebuild(self, values: Iterable[object]) -> Batch:
        """The batch with a new value for each of `fields`."""
        return self._build(iter(list(values)))

    def map(self, fn: Callable[[Leaf], object]) -> Batch:
        """The batch with each array replaced by `fn(leaf)`, and host fields as they were."""
        return self._build(iter([fn(x) if type(x) is Leaf else x for x in self.fields.values()]))

    def rows(self) -> int:
        """The number of examples, on which all arrays must agree."""
        per_example = [leaf for leaf in self.leaves if not is_joined(leaf.array)]
        first, *rest = per_example or self.leaves
        for leaf in rest:
            if len(leaf.array) != len(first.array):
                raise ValueError(
                    f"{leaf.name} has {len(leaf.array)} rows, but {first.name} has "
                    f"{len(first.array)}. Give every array one row per example, or add the "
                    "others in a later step."
                )
        return len(first.array)


def _split_if_flat(batch: Batch) -> tree.Node | None:
    """The fast path, for a dict or a tuple of numeric NumPy arrays."""
    node = tree.split(batch) if type(batch) in (dict, tuple) else None
    if node is None or not node.children:
        return None
    for child in node.children:
        if type(child) is not np.ndarray or not child.ndim or child.dtype.kind not in "biufc":
            return None
    return node


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Applies `fn` to every leaf, host fields included."""
    found, build = tree.flatten(value, is_leaf)
    return build(iter([fn(leaf) for leaf in found.values()]))


def are_text_or_dates(kinds: set[type]) -> bool:
    """Whether values of these types stay a list in a batch. Some of them may be None."""
    given = kinds - {type(None)}
    return bool(given) and all(issubclass(kind, _TEXT_OR_DATES) for kind in given)


def is_joined(array: AnyArray, axis: int = 0) -> bool:
    """Whether `Concat` joined examples along this axis."""
    return isinstance(array, Ragged) and array.axis == axis


@functools.cache
def is_numeric(dtype: DType) -> bool:
    # NumPy files bfloat16 and the other small types under "void".
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def as_array(value: Any, path: Path = ()) -> AnyArray | None:
    """`value` as a numeric NumPy or JAX array of any rank, or None if it is not one."""
    if type(value) is not np.ndarray and lazy_jax.is_array(value):
        return value
    array = _to_numpy(value, path)
    return array if array is not None and is_numeric(array.dtype) else None


def _to_numpy(value: Any, path: Path) -> Array | None:
    if type(value) is np.ndarray:
        return value
    if value is None or isinstance(value, (Skipped, type, *TEXT)):
        return None
    if isinstance(value, NUMBERS) or (isinstance(value, list) and _holds_only(NUMBERS, value)):
        return from_numbers(value, path)
    if foreign.is_images(value):
        return foreign.stack_images(value, path)
    array = None if type(value) is list else foreign.to_numpy(value, path)
    if array is None or array.dtype != object or array.ndim != 1 or isinstance(value, np.ndarray):
        return array
    # A table's column of lists is one array if they have one shape.
    rows = [_to_numpy(row, path) if isinstance(row, list | np.ndarray) else None for row in array]
    shapes = {None if row is None else row.shape for row in rows}
    return np.array(rows) if len(shapes) == 1 and None not in shapes else array


def from_numbers(values: Any, path: Path) -> Array:
    """One array from nested lists, with every integer kept exactly."""
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(
            f"{tree.describe(path)} is a list whose rows differ in length. Pad them to one "
            f"length, or keep it as a list with Collate({{{tree.dotted(path)!r}: 'skip'}})."
        ) from None
    # NumPy turns integers into floats or objects when no one type of its own fits them all.
    if array.dtype == object or (array.dtype.char in "dD" and (abs(array) >= 2.0**53).any()):
        exact = np.array(values, object)
        integers = [int(x) for x in exact.flat if isinstance(x, int | np.integer)]
        if len(integers) == exact.size:
            if exact.min() < 0 or exact.max() >= 2**64:
                raise ValueError(
                    f"{tree.describe(path)} holds integers from {exact.min()} to {exact.max()}, "
                    "which no 64-bit type can hold. Make them smaller, or keep them as strings."
                )
            return exact.astype(np.uint64)
        check_beside_floats(tree.describe(path), integers)
    return array


def check_beside_floats(name: str, integers: Iterable[int]) -> None:
    """Raises for an integer that float64 may round."""
    if abs(largest := max(integers, key=abs, default=0)) > 2**53:
        raise ValueError(f"{name} has floats, whose dtype would round {largest}. Use one dtype.")


def array_with_rows(value: Any, path: Path, by_dlpack: bool = False) -> AnyArray | None:
    """None for a host field."""
    if type(value) is np.ndarray:
        return value if value.ndim and is_numeric(value.dtype) else None
    if type(value) is Pieces:
        return value
    if isinstance(value, list) and not value:
        return None
    if by_dlpack and dlpack.can_import(value):
        return dlpack.to_jax(value, tree.describe(path)) if value.ndim else None
    array = as_array(value, path)
    return array if array is not None and array.ndim else None


def _scalar(value: object, path: Path) -> AnyArray | None:
    array = as_array(value, path)
    if array is None or array.ndim:
        return None
    return array.view(Weak) if type(value) in (int, float, complex) else array


def _holds_only(kinds: tuple[type, ...], rows: Any, depth: int = 0) -> bool:
    """Whether a list holds nothing but `kinds`, and lists or tuples of the same."""
    if depth > tree.MAX_DEPTH or (rows and not isinstance(rows[0], (list, tuple, *kinds))):
        return False
    others = {kind for kind in set(map(type, rows)) if not issubclass(kind, kinds)}
    if not others <= {list, tuple}:
        return False
    return not others or all(_holds_only(kinds, r, depth + 1) for r in rows if type(r) in others)
