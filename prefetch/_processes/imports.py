"""Sets a library up in a worker when the user's code imports it, which it may never do."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType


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
