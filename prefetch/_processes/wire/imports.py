"""A worker's imports: those to make ahead, and the libraries to set up if they ever come."""

import contextlib
import gc
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType

from prefetch._processes.wire import modules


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
        new = (each for name, each in modules.imported().items() if name not in known)
        specs = filter(None, (vars(each).get("__spec__") for each in new))
        return [x.name for x in specs if x.has_location and modules.is_installed_file(x.origin)]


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
