"""Copies of examples, for a collator that is called on them more than once.

An object of the user's own class is cloned only if the collator changes it, since a collator may
just as well compare it with others, or look it up in a dict.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from prefetch._batch import collated, tree
from prefetch._batch.copies import copy_writable
from prefetch._batch.leaves import is_leaf, map_leaves
from prefetch._batch.types import Collator

_LARGEST_ATTRIBUTE = 2**26  # Bytes. A larger one is shared: it is the dataset, not an example.


class _Trial(NamedTuple):
    cloned: set[type]
    changed: set[type]
    has_failed: bool


def copy_example(example: Any, kinds: set[type]) -> Any:
    """`copy_writable`, which here goes one level into the objects of these classes too."""
    if not kinds:
        return copy_writable(example)
    return _with_objects(lambda value: _clone(value) if type(value) in kinds else value, example)


def kinds_changed_by(collate: Collator, examples: list[Any]) -> set[type]:
    """The classes of the objects in `examples` that `collate` changes. It is tried on clones."""
    if not any(map(tree.split_object, _leaves_of(examples))):
        return set()
    trial = _try(collate, examples, spared=None)
    changed = trial.changed
    for kind in trial.cloned - changed:
        if not trial.has_failed:
            break
        trial = _try(collate, examples, spared=kind)  # It may need the very objects of one class.
        changed |= trial.changed
    return changed


def ids_within(examples: list[Any]) -> set[int]:
    """The ids of their leaves, and of the attributes of those."""
    leaves = _leaves_of(examples)
    nodes = filter(None, map(tree.split_object, leaves))
    attributes = {id(child) for node in nodes for child in node.children}
    return attributes | set(map(id, leaves))


def _leaves_of(examples: list[Any]) -> list[Any]:
    found: list[tuple[tree.Path, Any]] = []
    for example in examples:
        with contextlib.suppress(ValueError):  # It contains itself.
            tree.flatten(example, is_leaf, found)
    return [leaf for _, leaf in found]


def _try(collate: Collator, examples: list[Any], spared: type | None) -> _Trial:
    pairs: dict[int, tuple[object, object]] = {}

    def clone_once(value: object) -> object:
        if id(value) not in pairs:
            pairs[id(value)] = (value, value if type(value) is spared else _clone(value))
        return pairs[id(value)][1]

    given = [_with_objects(clone_once, example) for example in examples]
    cloned = [(value, clone) for value, clone in pairs.values() if clone is not value]
    has_failed = False
    try:
        if cloned:
            collate(given)
    except Exception:
        has_failed = True
    changed = {type(value) for value, clone in cloned if not _is_alike(value, clone)}
    return _Trial({type(value) for value, _ in cloned}, changed, has_failed)


def _with_objects(replace: Callable[[Any], Any], example: Any) -> Any:
    copied = copy_writable(example)
    with contextlib.suppress(ValueError):  # It contains itself.
        return map_leaves(replace, copied)
    return copied


def _clone(value: Any) -> Any:
    is_array = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    node = None if is_array or callable(value) else tree.split_object(value)
    if node is None:
        return value
    return node.make([_copy_attribute(child) for child in node.children])


def _copy_attribute(value: Any) -> Any:
    size = getattr(value, "nbytes", 0)
    is_large = isinstance(size, int) and size > _LARGEST_ATTRIBUTE
    return value if is_large else copy_writable(value)


def _is_alike(value: object, clone: object) -> bool:
    before = tree.split_object(value)
    after = tree.split_object(clone)
    if before is None or after is None or list(before.keys) != list(after.keys):
        return False
    pairs = zip(before.children, after.children)
    return all(old is new or collated.same(old, new) for old, new in pairs)
