"""Takes ownership of an item that the user's code hands over, so that it cannot change later.

A snapshot copies the containers and the writable arrays, tensors and images that something else
can still reach. Reference counts tell which those are, so a fresh array costs no copy.
`deep_copy` copies everything, whatever the counts are.
"""

import array
import contextlib
import copy
import dataclasses
import enum
import gc
import itertools
import types
import weakref
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from prefetch._batch import leaves, marks, tree
from prefetch._interop import dlpack, lazy_jax, pytorch, tensor_storage
from prefetch._interpreter import ONE_REFERENCE
from prefetch._memory.memory import LARGE, ORDINARY, Memory, copy_into
from prefetch._types import Array, Path

_NUMPY_SCALARS = set(np.sctypeDict.values()) - {np.void}  # A record is a view of its array.
IMMUTABLE = {int, float, complex, bool, str, bytes, type(None), *_NUMPY_SCALARS}
_COLLECTIONS = (OrderedDict, defaultdict, dict, deque, list, tuple)
_WORTH_TRACING = 2**16  # Bytes. A smaller array is quicker to copy than to trace.
_SHARED = itertools.repeat(0)  # Stands for the reference counts within a shared container.
_IN_PROGRESS = object()
_END = object()


def snapshot(box: Sequence[Any], memory: Memory = ORDINARY, given: Sequence[Any] = ()) -> Any:
    """`box[0]`, with a copy of each part that anything but `box` could still change.

    Args:
        box: A list or a tuple. The caller must have no other reference to the item.
        memory: Where large arrays are copied to.
        given: Another such box, with the input of the function that made the item. An array that
            the function has only passed on is then not taken for a shared one.
    """
    if type(box[0]) in IMMUTABLE:
        return box[0]
    is_private = getrefcount(box[0]) == ONE_REFERENCE
    try:
        try:
            return _Snapshot(memory).of(box[0], is_private, 0)
        except _WorthTracing:
            pass  # Outside the handler, whose traceback refers to the item.
        paths = _paths_in(box[0]) if memory.is_for_stack else None
        return _Snapshot(memory, _only_reachable_from(box, given), paths).of(box[0], False, 0)
    except _Cyclic:
        return box[0]


def copy_writable(item: Any) -> Any:
    """A snapshot of an item that the caller keeps."""
    return snapshot([item, item])


def snapshots(items: Iterator[Any], memory: Memory = ORDINARY) -> Iterator[Any]:
    """No variable may refer to an item, or it would look shared, here and in a later `map`."""
    box: list[Any] = []
    while True:
        box.append(next(items, _END))
        if type(box[0]) not in IMMUTABLE:
            if box[0] is _END:
                return
            box[0] = snapshot(box, memory.for_next_batch())
        yield box.pop()


class _WorthTracing(Exception):
    """A large array has several references, which may all be within the item or its input."""


class _Cyclic(Exception):
    """A part contains itself, or is nested without end. It is a graph, and passes as it is."""


@dataclasses.dataclass(slots=True)
class _Snapshot:
    """One walk over an item. A private container is edited in place, and a shared one is copied.

    Attributes:
        traced: The ids of the private objects, or None to go by each one's reference count.
        paths: By id, those of the arrays that may be laid out by device for a stack.
    """

    memory: Memory
    traced: set[int] | None = None
    paths: dict[int, Path] | None = None
    copies: dict[int, Any] = dataclasses.field(default_factory=dict)

    def of(self, value: Any, is_private: bool, depth: int) -> Any:
        if self.traced is not None:
            is_private = id(value) in self.traced
        if is_private:
            return self._take(value, True, depth)
        key = id(value)
        if key not in self.copies:
            self.copies[key] = _IN_PROGRESS
            self.copies[key] = self._take(value, False, depth)
        elif self.copies[key] is _IN_PROGRESS:
            raise _Cyclic
        return self.copies[key]

    def _take(self, value: Any, is_private: bool, depth: int) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return self._array(value, is_private, depth)
        if kind is dict:
            new = self._children(value.values(), is_private, depth)
            value = value if is_private else value.copy()
            if new is not None:
                value.update(zip(list(value), new))
            return value
        if kind is list or kind is tuple:
            new = self._children(value, is_private, depth)
            if new is not None:
                return kind(new)
            return value if is_private else value[:]
        if isinstance(value, np.ndarray):
            return self._array(value, is_private and not np.ma.isMaskedArray(value), depth)
        if isinstance(value, enum.Enum):
            return value
        if isinstance(value, _COLLECTIONS):
            base: Any = next(each for each in _COLLECTIONS if isinstance(value, each))
            children = list(base.values(value) if issubclass(base, dict) else base.__iter__(value))
            new = self._children(children, is_private, depth, holders=2)
            if new is None and (is_private or base is tuple):
                return value
            return _rebuilt(value, base, children, new or children)
        if isinstance(value, UserDict | UserList):
            new = self._children([value.data], is_private, depth, holders=2)
            if new is not None:
                value = copy.copy(value)
                (value.data,) = new
            return value
        if _is_record(value):
            return self._record(value, is_private, depth)
        return _leaf(value, is_private)

    def _children(
        self, children: Iterable[Any], is_private: bool, depth: int, holders: int = 1
    ) -> list[Any] | None:
        """Their snapshots, or None if each is its own. A private one has `holders` references."""
        if IMMUTABLE.issuperset(map(type, children)):
            return None
        if depth > tree.MAX_DEPTH:
            raise _Cyclic
        counts = list(map(getrefcount, children)) if is_private else _SHARED
        alone = ONE_REFERENCE + holders - 1
        new = []
        has_changed = False
        for child, count in zip(children, counts):
            if type(child) not in IMMUTABLE:
                try:
                    owned = self.of(child, count == alone, depth + 1)
                except _Cyclic:
                    if not is_private:  # Nothing leads back to a private container.
                        raise
                    owned = child
                has_changed = has_changed or owned is not child
                child = owned
            new.append(child)
        return new if has_changed else None

    def _record(self, value: Any, is_private: bool, depth: int) -> Any:
        node = tree.split_object(value)
        if node is None:
            return value
        new = self._children(node.children, is_private, depth, holders=2)
        is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
        if new is None and (is_private or is_frozen):
            return value
        return node.make(new or list(node.children))

    def _array(self, value: Array, is_private: bool, depth: int) -> object:
        if value.dtype.kind == "O":
            return self._objects(value, is_private, depth)
        if is_private and self._has_private_memory(value):
            return value
        if not value.flags.writeable and not _is_alias_of_writable(value):
            return value
        if 0 in value.strides and _is_broadcast(value.shape, value.strides):
            return value
        if value.nbytes >= _WORTH_TRACING and self.traced is None:
            raise _WorthTracing
        return marks.carry(value, self._copy(value))

    def _copy(self, value: Array) -> object:
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            return value.copy("K")
        if self.paths and id(value) in self.paths:
            cut = self.memory.empty_pieces(self.paths[id(value)], value.shape, value.dtype)
            if cut is not None:
                cut.fill(lambda rows, out: np.copyto(out, value[rows]), self.memory)
                return cut
        if value.nbytes < LARGE:
            return value.copy("K")
        copied = self.memory.empty(value.shape, value.dtype)
        copy_into(copied, value, self.memory)
        return copied

    def _objects(self, value: Array, is_private: bool, depth: int) -> Array:
        """An array of objects is a container."""
        is_private = is_private and self._has_private_memory(value)
        new = self._children(list(value.flat), is_private, depth, holders=2)
        if new is None:
            return value if is_private or not value.flags.writeable else value.copy()
        copied = value.copy()
        copied.flat[:] = np.fromiter(new, object, len(new))
        return copied

    def _has_private_memory(self, view: Any) -> bool:
        """Whether its memory is Python's or NumPy's, and only `view` leads to it."""
        while not weakref.getweakrefcount(view):
            if type(view) is bytearray:
                return True
            if not isinstance(view, np.ndarray | memoryview):
                break
            name = "obj" if type(view) is memoryview else "base"
            if getattr(view, name) is None:
                return isinstance(view, np.ndarray) and view.flags.owndata
            if getrefcount(getattr(view, name)) != ONE_REFERENCE:
                if self.traced is None or id(getattr(view, name)) not in self.traced:
                    break
            view = getattr(view, name)
        return False


def _paths_in(batch: object) -> dict[int, Path]:
    if not tree.has_only_built_ins(batch, leaves.is_column):
        return {}
    found, _ = tree.flatten(batch, leaves.is_column)
    return {id(leaf): path for path, leaf in found.items() if getattr(leaf, "ndim", 0)}


def _rebuilt(value: Any, base: Any, old: list[Any], new: list[Any]) -> Any:
    """With other children. A subclass's own methods may refuse them, or change them again."""
    makers = (vars(each).get("__new__") for each in type(value).__mro__)
    make = next(each for each in makers if isinstance(each, types.BuiltinFunctionType))
    copied = make(type(value), new) if base is tuple else make(type(value))
    if issubclass(base, dict):
        for key, child in zip(base.keys(value), new):
            base.__setitem__(copied, key, child)
    elif base is not tuple:
        base.__init__(copied, new, *([] if base is list else [value.maxlen]))
    if base is defaultdict:
        copied.default_factory = value.default_factory
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    mirrored = dict(zip(map(id, old), new))
    if in_dict is value:  # Its entries are its attributes.
        in_dict, in_slots = None, {"__dict__": copied}
    for name, each in {**(in_dict or {}), **(in_slots or {})}.items():
        object.__setattr__(copied, name, mirrored.get(id(each), each))
    return copied


def _is_alias_of_writable(view: Array) -> bool:
    """Whether it shows the whole of a writable array that something else refers to."""
    if not isinstance(view.base, np.ndarray) or getrefcount(view.base) == ONE_REFERENCE:
        return False
    return view.base.flags.writeable and view.base.nbytes == view.nbytes


def _is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return any(length > 1 and not stride for length, stride in zip(shape, strides))


def _is_record(value: object) -> bool:
    """Whether it is a container that keeps its children in attributes."""
    is_container = dataclasses.is_dataclass(type(value)) or lazy_jax.is_container(value)
    return is_container and not hasattr(type(value), "__array__")


def _leaf(value: Any, is_private: bool) -> Any:
    """Anything but a container or a NumPy array. An object of another class passes as it is."""
    if lazy_jax.is_array(value):
        IMMUTABLE.add(type(value))  # It cannot be named before JAX is imported.
        return value
    if isinstance(value, set | bytearray | array.array):
        return value if is_private else copy.copy(value)
    if isinstance(value, np.void):
        return value.copy()
    if isinstance(value, memoryview):
        return value if value.readonly else np.array(value).data
    if pytorch.is_tensor(value):
        is_fresh = is_private and tensor_storage.is_private(value)
        return value if is_fresh or _is_broadcast(value.shape, value.stride()) else value.clone()
    if hasattr(type(value), "putpixel"):
        return _image(value, is_private)
    if hasattr(type(value), "__dlpack_device__") and dlpack.is_on_gpu(value):
        is_fresh = is_private and getattr(value, "base", None) is None
        return value if is_fresh else value.astype(value.dtype, order="C")
    return value


def _image(image: Any, is_private: bool) -> Any:
    """Pillow sets `readonly` on an image that shows an array's memory."""
    if getattr(image, "fp", None) is not None:  # Not decoded yet, or one of several frames.
        if is_private or not getattr(image, "is_animated", False):
            return image
    elif is_private and not image.readonly:
        return image
    copied = image.copy()
    copied.format = image.format
    return copied


def _only_reachable_from(*boxes: Sequence[Any]) -> set[int]:
    """The ids of the objects whose every reference is from a box, or from another such object."""
    found: dict[int, object] = {}
    references: Counter[int] = Counter()

    def note(referents: Sequence[object]) -> set[int]:
        mutable = [each for each in referents if type(each) not in IMMUTABLE]
        found.update(zip(map(id, mutable), mutable))
        references.update(map(id, mutable))
        return set(map(id, mutable))

    private: set[int] = set()
    waiting = note([box[0] for box in boxes if box])
    while waiting:
        key = waiting.pop()
        if key not in private and getrefcount(found[key]) - ONE_REFERENCE == references[key]:
            private.add(key)
            part = found[key]
            waiting |= note([part.base] if isinstance(part, np.ndarray) else gc.get_referents(part))
    return private


def deep_copy(item: Any) -> Any:
    """A copy that shares only what cannot be copied, such as a lock or an open file."""
    return leaves.map_leaves(lambda leaf: _deep_copy(leaf, {}), item)


def _deep_copy(value: Any, seen: dict[int, Any]) -> Any:
    is_numpy = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if is_numpy or lazy_jax.is_array(value):  # On CPU, a JAX array may be a view of a NumPy one.
        return marks.carry(value, value.copy())
    if pytorch.is_tensor(value):  # `deepcopy` would copy the whole storage behind a view.
        return value.clone()
    if isinstance(value, memoryview):
        return np.array(value).data
    if type(value) is list and set(map(type, value)) <= IMMUTABLE:
        return value.copy()
    if type(value) in IMMUTABLE or type(value) is object:  # A sentinel keeps its identity.
        return value
    with contextlib.suppress(TypeError, RuntimeError, copy.Error):
        return copy.deepcopy(value)
    if id(value) not in seen:  # Some part of it cannot be copied, so copy the others one by one.
        seen[id(value)] = value  # A cycle leads back to the original.
        if (node := tree.split(value) or tree.split_object(value)) is not None:
            seen[id(value)] = node.make([_deep_copy(child, seen) for child in node.children])
    return seen[id(value)]
