"""Shows a worker the program's own modules as a fork would see them.

The worker imports such a module, so that what it does on import still happens. It then gets the
parent's code for each function that is sent, and the parent's value of each global, class attribute
and default argument that this code names. A value that cannot be pickled stays as it was imported.
"""

import argparse
import collections
import contextlib
import dis
import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Set
from dataclasses import is_dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from prefetch._processes.wire import modules
from prefetch._processes.wire.pickling import CACHED_FUNCTION, Call

CODE_TYPES: Any = (type, FunctionType, ModuleType, CACHED_FUNCTION)
_SCALARS = (str, bytes, int, float, bool, type(None))
_SEARCH_DEPTH = 8  # For code, inside a value that stays as it was imported.

Owner = ModuleType | type


class Program:
    """Follows the code that one pickle holds, and lists the updates that a worker needs for it.

    Args:
        can_send: Tries to pickle a value, which has this name.
        on_module: Is told each of the program's modules that the worker must import.

    Attributes:
        names: Every name in the code that it has followed.
    """

    def __init__(
        self, can_send: Callable[[object, str], bool], on_module: Callable[[ModuleType], None]
    ) -> None:
        self.names: set[str] = set()
        self._can_send = can_send
        self._on_module = on_module
        self._seen: dict[object, object] = {}  # By id, with the object, so that no id is reused.
        self._modules: list[ModuleType] = []  # Those that the code can reach as objects.
        self._to_follow: collections.deque[object] = collections.deque()
        self._to_send: collections.deque[tuple[Owner, str]] = collections.deque()
        self._updates: list[Call] = []

    def updates_for(self, code: object) -> list[Call]:
        """Those for a function, class or module, less the ones that have been listed before."""
        self._to_follow.append(code)
        while self._to_follow or self._to_send:  # A program's calls go too deep for recursion.
            if self._to_send:
                self._send(*self._to_send.popleft())
            else:
                self._follow(self._to_follow.popleft())
        updates, self._updates = self._updates, []
        return updates

    def _is_new(self, thing: object, name: str = "") -> bool:
        is_new = (id(thing), name) not in self._seen
        self._seen[id(thing), name] = thing
        return is_new

    def _follow(self, code: Any) -> None:
        if not self._is_new(code):
            return
        if isinstance(code, ModuleType):
            if modules.is_own(code):
                self._modules.append(code)
                scalars = {name for name, x in vars(code).copy().items() if type(x) in _SCALARS}
                self._add_globals(code, self.names | scalars)
        elif (owner := _owner_of(code)) is None:
            if type(code) is FunctionType and _is_users(code):  # cloudpickle sends its globals.
                self._note_names(code)
            self._send_cached_result(code)
        elif isinstance(code, type):
            self._on_module(sys.modules[code.__module__])
            self._updates.append(Call(_check_class, code, _outline(code)))
            self._to_follow.extend([*code.__bases__, type(code)])
            self._to_send.extend((code, name) for name in vars(code).copy())
        else:
            self._to_send.append((owner, code.__qualname__.rpartition(".")[2]))

    def _note_names(self, function: FunctionType) -> Set[str]:
        """Returns those that it looks up among its globals."""
        uses = _names_in(function.__code__)
        new = {name for _, name in uses} - self.names  # A string may be meant for `getattr`.
        self.names |= new
        for module in self._modules:
            self._add_globals(module, new)
        imports = {name for use, name in uses if use == "IMPORT_NAME"}
        self._to_follow.extend(_imported(imports, function.__globals__.get("__package__")))
        return {name for use, name in uses if use.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME"))}

    def _add_globals(self, module: ModuleType, names: Set[str]) -> None:
        found = sorted(name for name in names & vars(module).keys() if not _is_special(name))
        self._to_send.extend((module, name) for name in found)

    def _send(self, owner: Owner, name: str) -> None:
        if name not in vars(owner) or not self._is_new(owner, name):
            return
        value = vars(owner)[name]
        layers = _layers(value)
        place: object = owner
        if isinstance(owner, ModuleType):
            self._on_module(owner)
            place = Call(importlib.import_module, owner.__name__)
        if _is_definition(owner, name, layers):
            self._send_definition(place, name, layers)
        elif isinstance(owner, ModuleType) or _is_set_by_user(owner, name, layers):
            self._send_value(_set, place, name, value)
        elif name not in ("__dict__", "__weakref__"):  # These only lead back to the class.
            self._keep(value)

    def _send_definition(self, place: object, name: str, layers: list[Any]) -> None:
        outline = list(map(_describe, layers))
        for depth, function in enumerate(layers):
            if (home := _own_home(function)) is None:
                # A library's wrapper, such as `singledispatch`, may hold more.
                self._keep(function)
                self._send_cached_result(function)
                continue
            copy = Call(_with_code, place, name, outline, depth, function.__code__)
            self._updates.append(copy)
            self._add_globals(home, self._note_names(function))
            attributes = {key: x for key, x in vars(function).items() if not _is_special(key)}
            defaults = {key: getattr(function, key) for key in ("__defaults__", "__kwdefaults__")}
            for key, value in {**attributes, **{k: x for k, x in defaults.items() if x}}.items():
                self._send_value(setattr, copy, key, value)
            for index, cell in enumerate(function.__closure__ or ()):
                with contextlib.suppress(ValueError):  # It is empty.
                    if all(cell.cell_contents is not layer for layer in layers):
                        self._send_value(_set_cell, copy, index, cell.cell_contents)

    def _send_cached_result(self, cached: Any) -> None:
        """A cached function with no parameters stands for a global, such as `get_settings()`."""
        if type(cached) is CACHED_FUNCTION and _is_users(function := cached.__wrapped__):
            is_plain = not (inspect.signature(function).parameters or function.__closure__)
            if is_plain and cached.cache_info().currsize:  # So this call runs none of its code.
                self._send_value(_set_cached_result, cached, f"{function.__name__}()", cached())

    def _send_value(self, setter: Callable[..., None], place: object, key: Any, value: Any) -> None:
        is_scalar = type(value) in _SCALARS
        if issubclass(type(value), CODE_TYPES):
            self._to_follow.append(value)
        elif setter is _set and not is_scalar and modules.is_installed_object(key, value):
            return  # A copy would not be the library's own sentinel or registry.
        if is_scalar or self._can_send(value, str(key)):
            self._updates.append(Call(setter, place, key, value))
            return
        self._keep(value)
        if setter in (_set, _set_entry) and self._is_new(value, "entries"):
            imported = Call(_get, place, key)  # As with a config that also holds a log file.
            for name, entry in dict(_entries(value)).items():
                if type(name) in _SCALARS:
                    self._send_value(_set_entry, imported, name, entry)

    def _keep(self, value: object) -> None:
        """It stays as it was imported, but its code may name globals that can be sent."""
        for part in modules.reachable([value], _SEARCH_DEPTH):
            if issubclass(type(part), type):
                self._to_follow.append(part)
            elif home := _own_home(part):
                self._add_globals(home, self._note_names(part))


def _owner_of(code: Any) -> Owner | None:
    """The module or class of the program's own in which `code` is found by its name."""
    module = sys.modules.get(code.__module__)
    if module is None or not modules.is_own(module) or not modules.is_importable(code):
        return None
    owner = functools.reduce(getattr, code.__qualname__.split(".")[:-1], module)
    return owner if isinstance(owner, Owner) else None


@functools.lru_cache(maxsize=2**14)
def _names_in(code: CodeType) -> frozenset[tuple[str, str]]:
    """Each name or string in it and in the code nested in it, after the opcode that uses it."""
    kinds = {*dis.hasname, *dis.hasconst}
    steps = (each for each in dis.get_instructions(code) if each.opcode in kinds)
    uses = frozenset((each.opname, each.argval) for each in steps if type(each.argval) is str)
    return uses.union(*(_names_in(each) for each in code.co_consts if type(each) is CodeType))


def _imported(names: Set[str], package: str | None) -> Iterator[ModuleType]:
    """The modules that these import statements could mean, absolute or relative."""
    above = package.split(".") if package else []
    for name in sorted(names):
        for level in range(len(above) + 1):
            path = [*above[:level], *filter(None, name.split("."))]
            for end in range(level, len(path) + 1):
                if (module := sys.modules.get(".".join(path[:end]))) is not None:
                    yield module


def _layers(value: Any) -> list[Any]:
    """`value`, and the functions that it wraps."""
    layers = [value]
    for layer in layers:
        inner: list[object] = []
        if issubclass(type(layer), staticmethod | classmethod):
            inner = [layer.__func__]
        elif issubclass(type(layer), property):
            inner = [layer.fget, layer.fset]
        elif type(layer) is functools.cached_property:
            inner = [layer.func]
        elif callable(layer):
            with contextlib.suppress(AttributeError):  # Not `getattr`, which may run its code.
                inner = [object.__getattribute__(layer, "__dict__").get("__wrapped__")]
        layers += [x for x in inner if x is not None and all(x is not each for each in layers)]
    return layers


def _own_home(function: object) -> ModuleType | None:
    """The program's module whose source has this function. None for a dataclass's `__init__`."""
    if type(function) is not FunctionType or function.__code__.co_filename.startswith("<"):
        return None
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    is_home = module is not None and modules.is_own(module) and vars(module) is function.__globals__
    return module if is_home else None


def _is_users(function: object) -> bool:
    module = function.__globals__.get("__name__") if type(function) is FunctionType else None
    return module == "__main__" or _own_home(function) is not None


def _is_definition(owner: Owner, name: str, layers: list[Any]) -> bool:
    """Whether a `def` in the owner's source gave it this name."""
    if isinstance(owner, type):
        home, name = sys.modules[owner.__module__], f"{owner.__qualname__}.{name}"
    else:
        home = owner
    return any(_own_home(each) is home and each.__qualname__ == name for each in layers)


def _is_set_by_user(kind: type, name: str, layers: list[Any]) -> bool:
    """Whether a class attribute is the user's, and not made by Python or by a library."""
    if hasattr(type(layers[0]), "__get__"):
        return not name.startswith("__annotate") and any(map(_is_users, layers))
    return not (_is_special(name) or name == "_abc_impl" or issubclass(kind, enum.Enum))


def _is_special(name: str) -> bool:
    return len(name) > 2 and name.startswith("_") and name.endswith("_")


def _describe(layer: object) -> object:
    """What must be equal for one function's code to fit another."""
    if type(layer) is FunctionType:
        return layer.__qualname__, layer.__code__.co_freevars
    return type(layer).__name__


def _outline(kind: type) -> tuple[list[str], set[str]]:
    return [base.__name__ for base in kind.__bases__], set(vars(kind))


def _check_class(kind: type, outline: tuple[list[str], set[str]]) -> None:
    bases, names = _outline(kind)
    added = (name for name in names - outline[1])
    if bases != outline[0] or any(_is_definition(kind, x, _layers(vars(kind)[x])) for x in added):
        raise _differs(kind.__module__, kind.__qualname__)


def _with_code(owner: Owner, name: str, outline: list[object], depth: int, code: CodeType) -> Any:
    """The function that the import made, now with the parent's code: its file may have changed."""
    layers = _layers(vars(owner).get(name))
    if list(map(_describe, layers)) != outline:
        raise _differs(owner.__module__ if isinstance(owner, type) else owner.__name__, name)
    if layers[depth].__code__ != code:
        layers[depth].__code__ = code
    return layers[depth]


def _differs(module: str, name: str) -> ImportError:
    return ImportError(
        f"A worker process imported the module {module!r}, and got another `{name}` than your "
        "program runs. Its file has been edited, or it was decorated after the import. Reload the "
        "module, or restart the program."
    )


def _set(owner: Owner, name: str, value: object) -> None:
    if isinstance(owner, ModuleType):
        vars(owner)[name] = value
    elif vars(owner).get(name, _set) is not value:
        type.__setattr__(owner, name, value)  # Its metaclass may forbid that.


def _entries(value: object) -> dict[Any, Any]:
    """Those of a dict, a namespace or a dataclass. Any other object may not be changed in part."""
    if isinstance(value, dict):
        return value
    is_record = isinstance(value, SimpleNamespace | argparse.Namespace) or is_dataclass(value)
    return getattr(value, "__dict__", {}) if is_record else {}


def _get(place: object, key: Any) -> object:
    return (vars(place) if isinstance(place, Owner) else _entries(place)).get(key)


def _set_entry(place: object, key: object, value: object) -> None:
    _entries(place)[key] = value


def _set_cached_result(cached: Any, _: str, value: object) -> None:
    """Only a call can fill a cache, so the function returns `value` for one call."""
    function, code = cached.__wrapped__, cached.__wrapped__.__code__
    function.__code__, function.__defaults__ = (lambda x: x).__code__, (value,)
    cached.cache_clear()
    cached()
    function.__code__, function.__defaults__ = code, None


def _set_cell(function: FunctionType, index: int, value: object) -> None:
    assert function.__closure__ is not None
    function.__closure__[index].cell_contents = value
