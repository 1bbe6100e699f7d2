"""Tells the program's own modules from installed ones, imports them, and acts when one comes."""

import builtins
import contextlib
import functools
import gc
import importlib.abc
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle


def imported() -> dict[str, ModuleType]:
    """Not the lazy ones, which a look would load."""
    return {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType}


def own_names() -> list[str]:
    return _own_names(len(sys.modules))


@functools.lru_cache(maxsize=1)  # A fork that looked at every module would copy their pages.
def _own_names(count: int) -> list[str]:
    return [name for name, module in imported().items() if is_own(module)]


def is_own(module: ModuleType) -> bool:
    """Whether a worker imports it from outside the standard library and site-packages."""
    variables = object.__getattribute__(module, "__dict__")
    name = variables.get("__name__", "")
    file = variables.get("__file__")
    is_source = "__path__" in variables if file is None else _is_own_source(file)
    if not is_source or sys.modules.get(name) is not module:
        return False
    elsewhere = {"__main__", "prefetch", *cloudpickle.list_registry_pickle_by_value()}
    return not any(f"{name}.".startswith(f"{each}.") for each in elsewhere)


@functools.cache
def _is_own_source(file: str) -> bool:
    return file.endswith(".py") and not is_installed_file(file)


def is_installed_file(file: str) -> bool:
    return file.startswith(_installed_folders()) or f"{os.sep}site-packages{os.sep}" in file


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return tuple(os.path.join(folder, "") for folder in folders)


def is_installed_object(name: str, value: object) -> bool:
    """Whether `from library import name` gives this very value."""
    holders = (module for module in imported().values() if vars(module).get(name) is value)
    return any(_is_library(vars(module)) for module in holders)


def _is_library(variables: dict[str, Any]) -> bool:
    is_built_in = variables.get("__name__") in sys.builtin_module_names
    return is_built_in or is_installed_file(variables.get("__file__") or "")


def find(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def is_importable(code: Any) -> bool:
    """Whether a worker would find this function or class by its name."""
    with contextlib.suppress(AttributeError):
        if code.__module__ != "__main__" and code.__module__ in sys.modules:
            return find(code.__module__, code.__qualname__) is code
    return False


def reachable(roots: Sequence[object], depth: int) -> Iterator[Any]:
    """The roots and what they refer to, other than by way of a module or a function's globals."""
    seen = {id(sys.modules), id(vars(builtins))}
    level = list(roots)
    for _ in range(depth):
        yield from level
        seen.update(map(id, level))
        seen.update(id(each.__globals__) for each in level if type(each) is FunctionType)
        parts = gc.get_referents(*(x for x in level if not issubclass(type(x), ModuleType)))
        level = list({id(each): each for each in parts if id(each) not in seen}.values())


def import_all(names: Iterable[str]) -> None:
    """One that fails is left for whatever needs it, which can say more."""
    missing = [name for name in names if name not in sys.modules]
    for name in missing:
        # The parent has shown their warnings, perhaps before it made warnings errors.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)
    if missing:
        gc.freeze()  # Later collections then have only the dataset to walk.


class NewModules:
    """Finds the installed modules that a worker imports late, so that the template can in future.

    Not the user's own, nor any once the environment has changed: those may count on being imported
    after `worker_init_fn`.
    """

    def __init__(self) -> None:
        self._known = set(sys.modules)
        self._environment = dict(os.environ)

    def take(self) -> list[str]:
        if len(sys.modules) == len(self._known):
            return []
        known, self._known = self._known, set(sys.modules)
        if os.environ != self._environment:
            return []
        new = (each for name, each in imported().items() if name not in known)
        specs = filter(None, (vars(each).get("__spec__") for each in new))
        return [x.name for x in specs if x.has_location and is_installed_file(x.origin)]


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls back once, as soon as the module has been imported."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._stands_aside = False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._stands_aside:
            return None
        self._stands_aside = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._stands_aside = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and not self._stands_aside:
                self._stands_aside = True
                self._callback()

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
