"""A checksum of any item, at a bounded cost, that is the same in every process."""

import array
import contextlib
import itertools
import numbers
import os
import sys
import zlib
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prefetch._batch import tree
from prefetch._interop import pytorch
from prefetch._memory.pieces import Pieces

_PLAIN = (int, str, bytes, float, bool)
_MOST_NODES = 64
_MOST_SAMPLES = 512
_LONGEST_TEXT = 2**16  # Records may all begin with one long prompt.
_LARGEST_DEVICE_ARRAY = 2**20  # Elements. A larger one is not worth bringing back.
_TABLE_LIBRARIES = ("pandas", "polars", "pyarrow")


def fingerprint(item: object, checksum: int = 0, rules: int = 3) -> int:
    """Adds `item` to `checksum`. An object that cannot be looked into adds nothing.

    Args:
        rules: The format of the state that it is compared with.
    """
    if type(item) in _PLAIN:  # A fast path, for a source with many short epochs.
        return zlib.crc32(_sample(item), checksum)
    nodes = [item]
    for node in itertools.islice(nodes, _MOST_NODES):
        with contextlib.suppress(Exception):
            value = np.asarray(node) if type(node) is Pieces else node
            value = _unwrapped(value) if rules >= 3 else value
            checksum = zlib.crc32(_sample(value), checksum)
            nodes.extend(itertools.islice(_children(value), _MOST_NODES))
    return checksum


def _unwrapped(value: Any) -> object:
    """The values of a TensorFlow tensor, or a table's first rows. Other array-likes may be lazy."""
    if isinstance(value, array.array | deque | memoryview | range):
        return list(itertools.islice(value, _MOST_NODES))
    library = type(value).__module__.partition(".")[0]
    if library == "tensorflow":  # A ragged or sparse tensor keeps a dense one.
        return np.asarray(getattr(value, "flat_values", getattr(value, "values", value)))
    if library in _TABLE_LIBRARIES and hasattr(value, "__len__") and hasattr(value, "__array__"):
        return np.asarray(getattr(value, "iloc", value)[:_MOST_NODES])
    return value


def _sample(value: object) -> bytes:
    if type(value) is int:
        return (value % 2**64).to_bytes(8, "little")
    if isinstance(value, np.integer):
        return _sample(int(value))
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return _without_folder(value[:_LONGEST_TEXT]).encode(errors="replace")
    if isinstance(value, bytes | bytearray):
        return bytes(value[:: len(value) // _MOST_SAMPLES + 1])
    if isinstance(value, numbers.Number):
        return repr(value).encode()
    dense = value if isinstance(value, np.ndarray | dict | list | tuple) else _as_numpy(value)
    if isinstance(dense, np.ndarray) and not dense.dtype.hasobject:
        return np.asarray(dense).flat[:: dense.size // _MOST_SAMPLES + 1].tobytes()
    return b""


def _without_folder(text: str) -> str:
    """Data may lie elsewhere on the machine that resumes, so a numbered file goes by its name."""
    name = os.path.basename(text) if os.path.isabs(text) else text
    return name if name is text or any(map(str.isdigit, name)) else text


def _as_numpy(value: object) -> object:
    if pytorch.is_tensor(value):
        return pytorch.tensor_to_numpy(value) if value.is_cpu else None  # type: ignore[attr-defined]
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array) and value.size <= _LARGEST_DEVICE_ARRAY:
        with jax.transfer_guard("allow"):
            return np.asarray(value)
    return value


def _children(value: object) -> Iterator[object]:
    if isinstance(value, dict | UserDict):
        # A dict that is built from a set has another order in each process.
        yield from (value[key] for key in sorted(value, key=str))
    elif isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            yield from value.flat
    elif not isinstance(value, Mapping):  # Any other may load its values when asked for them.
        node = tree.split(value) or tree.split_object(value)
        if node is not None:
            yield from node.children
