"""The script that a worker process starts from.

It makes the package importable without running its `__init__`, which imports JAX. That would be
most of a worker's start-up and memory, so it waits until the user's code asks for a public name.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


def _register_package() -> None:
    file = Path(__file__).parents[2] / "__init__.py"
    spec = importlib.util.spec_from_file_location("prefetch", file)
    assert spec is not None
    package = importlib.util.module_from_spec(spec)

    def load_on_use(name: str) -> Any:
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(name)
        assert spec.loader is not None
        del vars(package)["__getattr__"]
        spec.loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = load_on_use
    sys.modules["prefetch"] = package


if __name__ == "__main__":
    sys.path[:], _descriptors = json.loads(os.environ.pop("PREFETCH_WORKER"))
    _register_package()
    importlib.import_module("prefetch._processes.worker.server").serve(_descriptors)
