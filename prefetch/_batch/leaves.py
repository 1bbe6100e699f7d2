"""Decides what in a batch is structure, what is an array, and what stays on the host."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from prefetch._batch import tree
from prefetch._batch.tree import Path

NUMBERS = (int, float, complex, np.number, np.bool_)
TEXT = (str, bytes)


class Skipped(list[Any]):
    """The values of a field collated with `"skip"`: a host field, whatever they are."""


class Ragged(np.ndarray[Any, Any]):
    """A field joined by `Concat`. Its rows are not examples, and lie in `groups` blocks."""

    groups = 1

    def __array_finalize__(self, original: Any) -> None:
        self.groups = getattr(original, "groups", 1)

    def __array_wrap__(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        # A reduction gives a scalar, as it does on a plain array.
        return array[()] if array.ndim == 0 else super().__array_wrap__(array, *args, **kwargs)


class Leaf(NamedTuple):
    path: Path
    array: Any
    root: str = "batch"

    @property
    def name(self) -> str:
        return tree.describe(self.path, self.root)


class Arrays:
    """The arrays of a batch, and the way back to a batch of the same structure."""

    def __init__(self, batch: Any, root: str = "batch", *, for_jax: bool = False) -> None:
        self._found: list[tuple[Path, Any]] = []
        self._build = tree.flatten(batch, is_leaf, self._found, for_jax=for_jax)
        self._leaves = [_with_rows(path, value, root) for path, value in self._found]
        self.leaves = [leaf for leaf in self._leaves if leaf]
        if not self.leaves:
            seen = [f"{tree.describe(p, root)}: {type(v).__name__}" for p, v in self._found[:5]]
            raise ValueError(
                f"The {root} holds no array (found {', '.join(seen) or 'nothing'}). Scalars and "
                "strings stay on the host. Stack examples with batch(), or use np.asarray."
            )

    def map(self, fn: Callable[[Leaf], Any]) -> Any:
        """The batch with each array replaced by `fn(leaf)`, and host fields as they were."""
        new = [fn(leaf) if leaf else value for leaf, (_, value) in zip(self._leaves, self._found)]
        return self._build(iter(new))

    def rows(self) -> int:
        """The number of examples, on which all arrays must agree."""
        first, *rest = [x for x in self.leaves if not isinstance(x.array, Ragged)] or self.leaves
        for leaf in rest:
            if len(leaf.array) != len(first.array):
                raise ValueError(
                    f"{leaf.name} has {len(leaf.array)} rows, but {first.name} has "
                    f"{len(first.array)}. Give every array one row per example, or add the "
                    "others in a later step."
                )
        return len(first.array)


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Applies `fn` to every leaf, host fields included."""
    found: list[tuple[Path, Any]] = []
    build = tree.flatten(value, is_leaf, found)
    return build(iter([fn(leaf) for _, leaf in found]))


def is_leaf(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array | Skipped):
        return True
    return isinstance(value, list) and (_holds_only(NUMBERS, value) or _holds_only(TEXT, value))


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@functools.cache
def is_numeric(dtype: np.dtype[Any]) -> bool:
    # NumPy files bfloat16 and the other small floats under "void".
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, np.number))


def as_array(value: Any, path: Path = ()) -> Any:
    """`value` as a numeric NumPy or JAX array of any rank, or None if it is not one."""
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError(
                f"{tree.describe(path)} is a masked array, and JAX would read its masked "
                "entries as data. Pass array.filled(...), and the mask as a field of its own."
            )
    elif isinstance(value, jax.Array):
        return value
    elif isinstance(value, (Skipped, type, *TEXT)):
        return None
    elif isinstance(value, (list, *NUMBERS)):
        if isinstance(value, list) and not _holds_only(NUMBERS, value):
            return None
        value = from_numbers(value, path)
    elif is_tensor(value):
        value = tensor_to_numpy(value)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        value = np.asarray(value)
    else:
        return None
    return value if is_numeric(value.dtype) else None


def from_numbers(values: Any, path: Path) -> np.ndarray[Any, Any]:
    """One array from nested lists, with every integer kept exactly."""
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(
            f"{tree.describe(path)} is a list whose rows differ in length. Pad them to one "
            "length, as Collate({key: 'pad'}) does."
        ) from None
    # NumPy turns integers into floats or objects when no one type of its own fits them all.
    if array.dtype == object or (array.dtype == float and (abs(array) >= 2.0**53).any()):
        exact = np.array(values, object)
        if all(isinstance(number, int | np.integer) for number in exact.flat):
            if exact.min() < 0 or exact.max() >= 2**64:
                raise ValueError(
                    f"{tree.describe(path)} holds integers from {exact.min()} to {exact.max()}, "
                    "which no 64-bit type can hold. Make them smaller, or keep them as strings."
                )
            return exact.astype(np.uint64)
    return array


def tensor_to_numpy(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(jax.dtypes.bfloat16)
    return tensor.numpy(force=True)


def copy_arrays(item: Any) -> Any:
    """`item` with new containers and its own copy of each array that could be overwritten."""
    return map_leaves(_copy, item)


def _with_rows(path: Path, value: Any, root: str) -> Leaf | None:
    """None for a host field."""
    array = None if isinstance(value, list) and not value else as_array(value, path)
    return Leaf(path, array, root) if array is not None and array.ndim else None


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if is_tensor(value):
        return value.clone()
    if isinstance(value, jax.Array):
        return value.copy()  # On CPU it may be a window on a NumPy buffer.
    if isinstance(value, list | bytearray) or hasattr(value, "__array__"):
        return copy.deepcopy(value)
    return value


def _holds_only(kinds: tuple[type, ...], rows: Any, depth: int = 0) -> bool:
    """Whether a list holds nothing but `kinds`, and lists or tuples of the same."""
    if depth > tree.MAX_DEPTH or (rows and not isinstance(rows[0], (list, tuple, *kinds))):
        return False
    others = {kind for kind in set(map(type, rows)) if not issubclass(kind, kinds)}
    if not others <= {list, tuple}:
        return False
    return not others or all(_holds_only(kinds, r, depth + 1) for r in rows if type(r) in others)
