"""Copies of examples, for a collator that may work in place.

An object of the user's own class that could be a key of a dict is shared, since a collator may
look it up. It is cloned only once it has been seen to change.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from prefetch._batch import leaves, tree
from prefetch._batch.collated import content
from prefetch._batch.copies import copy_writable
from prefetch._types import Path

_LARGEST_ATTRIBUTE = 2**26  # Bytes. A larger one is shared: it is the dataset, not an example.


class _Saved(NamedTuple):
    value: object
    clone: object
    attributes: dict[str, Hashable]

    def has_changed(self) -> bool:
        """To set an attribute that was unset, as a cache does, is no change."""
        return not self.attributes.items() <= _attributes(self.value).items()


class Originals:
    """Some examples as they were before a collator got them."""

    def __init__(self, examples: list[Any]) -> None:
        self._saved: dict[int, _Saved] = {}
        self._examples = [_copy(example, self._save) for example in examples[:-1]]
        in_others = set(self._saved)
        self._examples.append(_copy(examples[-1], self._save))
        self._only_in_last = set(self._saved) - in_others

    def has_last_changed(self) -> bool:
        """Whether an object of the last example's own, which the fillers share, has changed."""
        return any(self._saved[key].has_changed() for key in self._only_in_last)

    def copies(self, count: int = 0) -> list[Any]:
        """Of every example, and of the last again until there are `count`."""
        changed = {key: saved.clone for key, saved in self._saved.items() if saved.has_changed()}

        def as_it_was(value: object) -> object:
            return _clone(changed[id(value)]) if id(value) in changed else value

        fillers = self._examples[-1:] * (count - len(self._examples))
        return [_copy(example, as_it_was) for example in self._examples + fillers]

    def _save(self, value: object) -> object:
        if id(value) not in self._saved:
            self._saved[id(value)] = _Saved(value, _clone(value), _attributes(value))
        return value


def copy_example(example: Any) -> Any:
    return _copy(example, lambda shared: shared)


def _copy(example: Any, replace_shared: Callable[[Any], Any]) -> Any:
    def copy_leaf(leaf: Any) -> Any:
        if _is_shared(leaf):
            return replace_shared(leaf)
        return _clone(leaf) if _split(leaf) else _copy_data(leaf)

    found: list[tuple[Path, Any]] = []
    with contextlib.suppress(ValueError):  # It contains itself.
        build = tree.flatten(example, lambda x: leaves.is_leaf(x) or _is_shared(x), found)
        return build(iter([copy_leaf(leaf) for _, leaf in found]))
    return example


def _is_shared(value: object) -> bool:
    return isinstance(value, Hashable) and not isinstance(value, tuple) and bool(_split(value))


def _split(value: object) -> tree.Node | None:
    is_array = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    return None if is_array or callable(value) else tree.split_object(value)


def _clone(value: Any) -> Any:
    node = _split(value)
    with contextlib.suppress(Exception):  # It may refuse to be copied.
        if node is not None:
            return node.make([_copy_data(child) for child in node.children])
    return value


def _copy_data(value: Any) -> Any:
    return value if _is_large(value) else copy_writable(value)


def _attributes(value: object) -> dict[str, Hashable]:
    node = _split(value)
    pairs = zip(node.keys, node.children) if node else ()
    return {key: id(x) if _is_large(x) else content(x) for key, x in pairs if x is not None}


def _is_large(value: object) -> bool:
    size = getattr(value, "nbytes", 0)
    return isinstance(size, int) and size > _LARGEST_ATTRIBUTE
