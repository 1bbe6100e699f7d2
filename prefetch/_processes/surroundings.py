"""Gives a worker its parent's directory, path and settings, and its identity in torch."""

import contextlib
import os
import sys
from typing import Any

from prefetch._processes import torch_worker
from prefetch._processes.imports import after_import
from prefetch._processes.protocol import Context


class Surroundings:
    """No library is imported for this. Each is set up if and when it is."""

    def __init__(self) -> None:
        self._context: Context | None = None
        self._identity: dict[str, Any] | None = None
        self._libraries: set[str] = set()
        after_import("jax", self._adopt_jax)
        after_import("torch", self._adopt_torch)
        after_import("multiprocessing", self._adopt_multiprocessing)

    def enter(self, context: Context) -> None:
        if self._context is not None:
            for name in self._context.environment.keys() - context.environment.keys():
                os.environ.pop(name, None)
        self._context = context
        with contextlib.suppress(OSError):
            os.chdir(context.directory)
        sys.path[:] = context.path
        for name, value in context.environment.items():
            if os.environ.get(name) != value:
                os.environ[name] = value
        self._apply()

    def identify(self, identity: dict[str, Any] | None) -> None:
        """Sets the fields of what torch's `get_worker_info` returns."""
        self._identity = identity
        if "torch" in self._libraries:
            torch_worker.set_worker_info(identity)

    def _adopt_jax(self) -> None:
        self._libraries.add("jax")
        self._apply()

    def _adopt_torch(self) -> None:
        self._libraries.add("torch")
        torch_worker.prepare_worker()
        torch_worker.set_worker_info(self._identity)
        self._apply()

    def _adopt_multiprocessing(self) -> None:
        self._libraries.add("multiprocessing")
        self._apply()

    def _apply(self) -> None:
        if self._context and "multiprocessing" in self._libraries:
            sys.modules["multiprocessing"].current_process().authkey = self._context.authkey
        if self._context and "jax" in self._libraries:
            for name, value in self._context.jax_settings.items():
                sys.modules["jax"].config.update(name, value)
        if self._context and "torch" in self._libraries:
            torch_worker.apply_settings(self._context.torch_settings)
