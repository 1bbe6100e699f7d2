"""Tells the program's own modules from installed ones, and searches what they hold."""

import builtins
import functools
import gc
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle


def imported() -> dict[str, ModuleType]:
    """Not the lazy ones, which a look would load."""
    return {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType}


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
