"""Pickles values for another process, with their large arrays kept apart as raw bytes."""

import functools
import importlib
import io
import linecache
import marshal
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from prefetch._batch import marks
from prefetch._interop import pytorch
from prefetch._processes.wire import exceptions
from prefetch._processes.wire.modules import find, is_importable
from prefetch._processes.wire.rngs import global_rng, global_rngs

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

CACHED_FUNCTION: Any = type(functools.cache(abs))

# A class from a script or a notebook travels by value. If it came back so, cloudpickle would
# overwrite the original's attributes with the copy's. So from its first trip on, it has a token.
_tokens: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_adopted: dict[int, type] = {}


class Extent(NamedTuple):
    """Bytes that lie in shared memory, and need no sending."""

    offset: int
    size: int


class Packet(NamedTuple):
    pickled: bytes | Extent
    blobs: Sequence[Bytes | Extent]


class Call:
    """Unpickles as the result of `fn(*args)`."""

    def __init__(self, fn: Callable[..., object], *args: object) -> None:
        self._reduction = (fn, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs one value. The packet's blobs are views of the value's arrays.

    Args:
        least: The size from which an array becomes a blob.
        known: The tokens that the receiving worker has. None in a worker, which issues none.

    Attributes:
        introduced: The tokens that the packet teaches its receiver.
        errors_seen: The ids of exceptions, to which no other may refer back.
    """

    def __init__(self, least: int, known: set[int] | None = None) -> None:
        self._file = io.BytesIO()
        self._known = known
        self._blobs: list[Bytes] = []
        self.introduced: dict[int, type] = {}
        self.errors_seen: set[int] = set()
        # Not a bound method, whose cycle would keep the arrays alive.
        set_aside = functools.partial(_set_aside, self._blobs, least)
        super().__init__(self._file, 5, buffer_callback=set_aside)

    def pack(self, value: object) -> Packet:
        self.dump((value, self.introduced))  # The second fills as the first is pickled.
        return Packet(self._file.getvalue(), self._blobs)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return marks.reduce(value) or self.reduce_array(value)
        if id(value) in _BY_NAME:
            return NotImplemented
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, BaseException):
            if id(value) in self.errors_seen:
                raise pickle.PicklingError("The exception refers to itself.")
            self.errors_seen.add(id(value))
            return exceptions.reduce(value, self._survives, in_worker=self._known is None)
        if isinstance(value, types.CodeType):
            return _reduce_code(value)
        if _would_change(value):
            raise TypeError(f"cannot pickle {type(value).__name__!r} object")
        if type(value) is functools.cached_property:  # On Python 3.11 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is CACHED_FUNCTION and not is_importable(value):
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if pytorch.is_plain_tensor(value):
            return reduce_tensor(value)
        if type(value).__name__ == "FlagValues" and value is find("absl.flags", "FLAGS"):
            return find, ("absl.flags", "FLAGS")
        if type(value).__name__ in ("Random", "RandomState", "Generator"):
            # `from random import randint` binds the global RNG, which each worker seeds.
            for library, rng in global_rngs().items():
                if value is rng:
                    return global_rng, (library,)
        return super().reducer_override(value)

    def reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if not is_raw(array):
            return NotImplemented
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        flat = np.asarray(array).ravel(order).view(np.uint8)  # type: ignore[arg-type]
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        reduction = (pickle.PickleBuffer(flat.data), array.shape, dtype, order)
        if type(array) in (np.ndarray, np.memmap):
            return _array, reduction
        return _subclass_array, (type(array), getattr(array, "__dict__", {}), *reduction)

    def _reduce_class(self, kind: type) -> Any:
        token = _tokens.get(kind)
        if token is not None and (self._known is None or token in self._known):
            return _class_for, (token,)
        reduction = super().reducer_override(kind)
        if reduction is not NotImplemented and self._known is not None:
            token = _tokens.setdefault(kind, random.SystemRandom().getrandbits(63))
            _classes[token] = kind
            self.introduced[token] = kind
        return reduction

    def _survives(self, value: object) -> bool:
        trial = Packer(sys.maxsize, self._known)
        trial.errors_seen = set(self.errors_seen)
        try:
            packet = trial.pack(value)
            if self._known is None:
                unpack(packet)
        except Exception:
            return False
        return True


def unpack(packet: Packet, shared: Bytes | None = None) -> Any:
    """The value, whose arrays are views of the packet's blobs and of `shared`."""
    buffers = [resolve(blob, shared) for blob in packet.blobs]
    value, introduced = pickle.loads(resolve(packet.pickled, shared), buffers=buffers)
    for token, kind in introduced.items():
        _tokens[kind] = token
        _classes[token] = kind
        _adopted[token] = kind
    return value


def name_script_classes() -> None:
    """Lets plain pickle find them in a worker. torch traces a DataPipe's graph by pickling it."""
    for kind in _adopted.values():
        if kind.__module__ == "__main__" and kind.__qualname__ == kind.__name__:
            setattr(sys.modules["__main__"], kind.__name__, kind)


def resolve(blob: bytes | Bytes | Extent, shared: Any) -> Any:
    return shared[blob.offset : blob.offset + blob.size] if isinstance(blob, Extent) else blob


def is_raw(array: np.ndarray[Any, Any]) -> bool:
    """Whether its bytes, shape and dtype are all that pickle would send."""
    kind = type(array)
    methods = ("__reduce__", "__reduce_ex__", "__setstate__")
    ordinary = kind is np.ndarray or all(
        getattr(kind, m) is getattr(np.ndarray, m) for m in methods
    )
    return ordinary and not array.dtype.hasobject and array.dtype.itemsize > 0


def _writable(buffer: Any) -> Any:
    """The receiver's own copy of the bytes, which pickle wraps if the sender's were read-only."""
    if isinstance(buffer, bytes):
        return bytearray(buffer)
    return buffer.obj if isinstance(buffer, memoryview) else buffer


def _set_aside(blobs: list[Bytes], least: int, buffer: pickle.PickleBuffer) -> bool:
    """False for a buffer that is to stay out of the pickle."""
    raw = buffer.raw()
    if len(raw) < least:
        return True
    blobs.append(np.frombuffer(raw, np.uint8))
    return False


def _array(buffer: Any, shape: tuple[int, ...], dtype: Any, order: Any) -> Any:
    return np.ndarray(shape, dtype, _writable(buffer), order=order)


def _subclass_array(kind: type, attributes: dict[str, Any], *reduction: Any) -> Any:
    array = _array(*reduction).view(kind)
    for name, value in attributes.items():
        setattr(array, name, value)
    return array


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle would drop its file's name, and with that the lines of a traceback."""
    source = linecache.cache.get(code.co_filename, ())
    in_memory_only = len(source) == 4 and source[1] is None  # A notebook's cell.
    return _code, (marshal.dumps(code), source if in_memory_only else None)


def _code(marshalled: bytes, source: Any) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    if source is not None:
        linecache.cache.setdefault(code.co_filename, source)
    return code


def _would_change(value: object) -> bool:
    """Whether cloudpickle would put in its place something that gives other values."""
    if type(value) is io.TextIOWrapper:  # A StringIO, whose `seek` counts characters, not bytes.
        return value is not sys.stdout and value is not sys.stderr
    if type(value) is memoryview:  # Its bytes, whatever its items were.
        return value.format != "B" or value.ndim != 1
    return False


def _cached_function(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _class_for(token: int) -> type:
    return _classes[token]


def reduce_tensor(tensor: Any, *, over_storage: bool = False) -> tuple[Any, ...]:
    """Pickles a plain tensor as a NumPy array, where torch would copy its whole storage.

    With `over_storage` the array's base is that storage, so that views of it can be told.
    """
    torch = sys.modules["torch"]
    name = pytorch.dtype_name(tensor)
    array = (tensor.view(torch.int16) if name == "bfloat16" else tensor).numpy()
    if over_storage and array.size and array.nbytes != tensor.untyped_storage().nbytes():
        storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
        offset = tensor.storage_offset() * array.itemsize
        array = np.ndarray(array.shape, array.dtype, storage.numpy(), offset, array.strides)
    return rebuild_tensor, (array, name)


def rebuild_tensor(array: Any, dtype: str) -> Any:
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor


# What most packets refer to. cloudpickle takes longer to find that out than to pickle an example.
_BY_NAME = frozenset(map(id, (_array, rebuild_tensor, np.dtype)))
