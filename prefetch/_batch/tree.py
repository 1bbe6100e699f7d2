"""Takes nested containers apart and puts them back together.

`jax.tree` will not do: it sorts a dict's keys, and does not look into other mappings or
plain dataclasses.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prefetch._interop import lazy_jax
from prefetch._types import Path

MAX_DEPTH = 100
_OBJECT_LEVELS = 3  # How far `size_of` follows attributes, which may lead to half of the program.

Rebuild = Callable[[Iterator[Any]], Any]
IsLeaf = Callable[[Any], bool]


class Attribute(str):
    """A key that is written `.name` rather than `['name']`."""


class Node(NamedTuple):
    """One level of a container."""

    keys: Sequence[Any]
    children: Sequence[Any]
    make: Callable[[Any], Any]  # From a list of children. A plain dict's also takes an iterator.
    static: object = None  # What a type registered with JAX holds beside its children.


def describe(path: Path, root: str = "batch") -> str:
    return root + "".join(f".{k}" if isinstance(k, Attribute) else f"[{k!r}]" for k in path)


def dotted(path: Path) -> str:
    """The key by which users name a field."""
    return ".".join(map(str, path))


def keys_to(path: Path) -> list[str]:
    """The dotted key of a field, and then those of the containers around it."""
    return [dotted(path[:end]) for end in range(len(path), 0, -1)]


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"{describe(path[:3])}... is nested more than {MAX_DEPTH} levels deep, "
            "or contains itself. Flatten it, or remove the cycle."
        )


def split(value: Any) -> Node | None:
    """The top level of `value`, or None if it is not a container."""
    if type(value) is dict:
        keys = list(value)
        return Node(keys, list(value.values()), lambda new: dict(zip(keys, new)))
    if isinstance(value, Mapping):
        keys = list(value)
        return Node(keys, list(value.values()), lambda new: like(value, zip(keys, new)))
    if type(value) in (list, tuple):
        return Node(range(len(value)), value, type(value))
    if value is not None and lazy_jax.is_container(value):
        return _split_registered(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        keys = list(map(Attribute, value._fields))
        return Node(keys, value, lambda new: type(value)(*new))
    if _is_plain_dataclass(value):
        keys = [Attribute(field.name) for field in dataclasses.fields(value)]
        return Node(keys, [getattr(value, k) for k in keys], partial(_replace, value, keys))
    if isinstance(value, list | tuple):
        return Node(range(len(value)), value, tuple if isinstance(value, tuple) else list)
    return None


def split_object(value: object) -> Node | None:
    """The attributes of an instance of a user's class. None if a copy of it could do harm."""
    kind = type(value)
    is_builtin = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if is_builtin and kind is not types.SimpleNamespace:
        return None
    if isinstance(value, type | enum.Enum | types.ModuleType) or hasattr(kind, "__del__"):
        return None
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    attributes = {**(in_dict or {}), **(in_slots or {})}
    if not attributes:
        return None
    keys = list(map(Attribute, attributes))
    return Node(keys, list(attributes.values()), partial(_replace, value, keys))


def like(mapping: Mapping[Any, Any], entries: Any) -> Mapping[Any, Any]:
    """`of_same_type`, with the attributes that `mapping` has beside its entries."""
    if type(mapping) is dict:
        return dict(entries)
    rebuilt = of_same_type(mapping, entries)
    attributes = _loose_attributes(mapping)
    if attributes and type(rebuilt) is not type(mapping):  # Its constructor takes other arguments.
        with contextlib.suppress(TypeError):
            blank: Any = copy.copy(mapping)
            if blank is not mapping:
                blank.clear()
                blank.update(rebuilt)
                rebuilt = blank
    if attributes and type(rebuilt) is type(mapping):
        vars(rebuilt).update(attributes)
    return rebuilt


def _loose_attributes(value: Any) -> dict[str, Any]:
    """The attributes of a dict subclass or a dataclass that are not entries or fields."""
    attributes = getattr(value, "__dict__", None)
    if not attributes:
        return {}
    if isinstance(value, dict | collections.UserDict):
        entries = getattr(value, "data", None) if not isinstance(value, dict) else value
        mirrored = {id(x) for x in value.values() if hasattr(x, "__len__")} | {id(entries)}
        return {k: x for k, x in attributes.items() if k not in value and id(x) not in mirrored}
    if _is_plain_dataclass(value) and not lazy_jax.is_container(value):
        fields = {field.name for field in dataclasses.fields(value)}
        return {key: x for key, x in attributes.items() if key not in fields}
    return {}


def check_constants(values: Sequence[Any], nodes: Sequence[Node], name: str, what: str) -> None:
    """Raises if containers differ in a static field or an attribute. A batch can hold only one."""
    for i, node in enumerate(nodes):
        if not _equal(node.static, nodes[0].static):
            raise ValueError(
                f"{name} has the static fields {nodes[0].static!r} in {what} 0 and {node.static!r} "
                f"in {what} {i}, and a batch can hold only one value of each. Make that field an "
                "ordinary one, or batch only examples that agree on it."
            )
    attributes = list(map(_loose_attributes, values))
    for key in {key for each in attributes for key in each}:
        if isinstance(values[0], Mapping) and key.startswith("_"):
            continue
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # They cannot be compared.
            if all(_equal(each.get(key), attributes[0].get(key)) for each in attributes):
                continue
        raise ValueError(
            f"{name} has an attribute {key!r} that differs by {what} and is not a field, so it "
            "cannot be batched. Make it an entry, a property, or a field such as "
            f"`{key}: object = dataclasses.field(init=False)`."
        )


def of_same_type(mapping: Mapping[Any, Any], entries: Any) -> Mapping[Any, Any]:
    """A mapping of the same type with other entries; a dict if the type cannot be rebuilt."""
    plain = dict(entries)
    if type(mapping) is dict:
        return plain
    if isinstance(mapping, collections.defaultdict):
        return collections.defaultdict(mapping.default_factory, plain)
    if hasattr(type(mapping), "data_vars"):  # An xarray Dataset holds only arrays with named axes.
        fits = plain.keys() == set(mapping) and all(hasattr(x, "dims") for x in plain.values())
        return mapping.assign(plain) if fits else plain  # type: ignore[attr-defined]
    try:
        rebuilt = type(mapping)(plain)  # type: ignore[call-arg]
        return rebuilt if set(rebuilt) == set(plain) else plain
    except Exception:  # Its constructor takes something else, as that of an HDF5 group does.
        return plain


def flatten(value: Any, is_leaf: IsLeaf, for_jax: bool = False) -> tuple[dict[Path, Any], Rebuild]:
    """The leaves by path, and a function that rebuilds `value` from an iterator of new ones.

    With `for_jax`, mappings that JAX cannot look into are rebuilt as dicts.
    """
    leaves: dict[Path, Any] = {}
    return leaves, _flatten(value, is_leaf, for_jax, leaves, ())


def _flatten(value: Any, is_leaf: IsLeaf, for_jax: bool, leaves: Any, path: Path) -> Rebuild:
    node = None if is_leaf(value) else split(value)
    if node is None:
        leaves[path] = value
        return next
    check_depth(path)
    children = zip(node.keys, node.children)
    builders = [_flatten(x, is_leaf, for_jax, leaves, (*path, key)) for key, x in children]
    if type(value) is dict and builders.count(next) == len(builders):  # The usual batch.
        return node.make
    if for_jax and isinstance(value, Mapping) and not lazy_jax.is_container(value):
        return lambda new: {key: build(new) for key, build in zip(node.keys, builders)}
    return lambda new: node.make([build(new) for build in builders])


def has_only_built_ins(value: Any, is_leaf: IsLeaf) -> bool:
    """Whether all containers are built-in. Other constructors may expect real arrays."""
    found, _ = flatten(value, lambda x: type(x) not in (dict, list, tuple) or is_leaf(x))
    return all(is_leaf(x) or split(x) is None for x in found.values())


def size_of(value: object, most_nodes: int, most_in_list: int) -> int:
    """Estimates the bytes in the leaves of any value. It never raises, and loads no lazy data."""
    total = 0.0
    # Breadth first. A long list is sampled, so each part stands for `count` like it.
    parts: list[tuple[Any, float, int]] = [(value, 1.0, _OBJECT_LEVELS)]
    for part, count, levels in parts:
        with contextlib.suppress(Exception):
            is_safe = _is_safe_to_open(part)
            node = split(part) if is_safe else None
            if is_safe and node is None and levels:
                node, levels = split_object(part), levels - 1
            if node is not None:
                step = len(part) // most_in_list + 1 if isinstance(part, list | tuple) else 1
                some = node.children[::step][: most_nodes - len(parts)]
                parts += [(x, count * len(node.children) / len(some), levels) for x in some]
            elif hasattr(type(part), "getbands"):  # A PIL image, whose pixels Python omits.
                total += count * part.width * part.height * len(part.getbands())
            else:
                total += count * int(getattr(part, "nbytes", sys.getsizeof(part)))
    return round(total)


def _is_safe_to_open(value: object) -> bool:
    if isinstance(value, Mapping):  # Other mappings may load their values lazily.
        return isinstance(value, dict | collections.UserDict)
    kind = type(value)
    is_array = hasattr(kind, "nbytes") or hasattr(kind, "__array_interface__")
    return kind not in (int, float, str) and not is_array


def _is_plain_dataclass(value: object) -> bool:
    kind = type(value)
    is_array = hasattr(kind, "__array__") and hasattr(kind, "shape")  # As zarr's are.
    return dataclasses.is_dataclass(kind) and not is_array


def _equal(one: object, other: object) -> bool:
    if one is other:
        return True
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if hasattr(type(one), "__array__") or hasattr(type(other), "__array__"):
        return np.array_equal(np.asarray(one), np.asarray(other))
    return bool(one == other)


def _split_registered(value: Any) -> Node:
    jax = lazy_jax.module()
    found, treedef = jax.tree.flatten_with_path(value, lambda node: node is not value)
    keys = [_key(path[0]) for path, _ in found]
    static = None if hasattr(value, "_fields") else treedef.node_data()[1]
    return Node(keys, [child for _, child in found], treedef.unflatten, static)


def _key(entry: Any) -> Any:
    tree_util = lazy_jax.module().tree_util
    if isinstance(entry, tree_util.GetAttrKey):
        return Attribute(entry.name)
    return entry.idx if isinstance(entry, tree_util.SequenceKey) else getattr(entry, "key", entry)


def _replace(original: Any, names: list[Any], values: list[Any]) -> Any:
    # Not the constructor: a `__post_init__` written for one example must not see a batch.
    new = copy.copy(original)
    if new is original:  # An immutable type, such as an enum.
        return original
    for name, value in zip(names, values):
        object.__setattr__(new, str(name), value)
    return new
