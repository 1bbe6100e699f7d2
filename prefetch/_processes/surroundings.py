"""Gives a worker its parent's settings, loggers and flags, and its identity in torch."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from prefetch._processes import absl_flags, logs, torch_worker
from prefetch._processes.imports import after_import
from prefetch._processes.protocol import Context


class Surroundings:
    """No library is imported for this. Each is set up if and when it is."""

    def __init__(self, send_log: Callable[[logs.Logged], None]) -> None:
        self._context: Context | None = None
        self._identity: dict[str, Any] | None = None
        self._libraries: set[str] = set()
        self._loggers = logs.Mirror(send_log)
        self._flags: absl_flags.Mirror | None = None
        after_import("absl.flags", self._adopt_flags)
        after_import("absl.logging", self.apply)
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
        self.apply()

    def identify(self, identity: dict[str, Any] | None) -> None:
        """Sets the fields of what torch's `get_worker_info` returns."""
        self._identity = identity
        if "torch" in self._libraries:
            torch_worker.set_worker_info(identity)

    def _adopt_flags(self) -> None:
        self._flags = absl_flags.Mirror()
        self.apply()

    def _adopt_jax(self) -> None:
        self._libraries.add("jax")
        self.apply()

    def _adopt_torch(self) -> None:
        self._libraries.add("torch")
        torch_worker.prepare_worker()
        torch_worker.set_worker_info(self._identity)
        self.apply()

    def _adopt_multiprocessing(self) -> None:
        self._libraries.add("multiprocessing")
        self.apply()

    def apply(self, *, after_imports: bool = False) -> None:
        """To be called again `after_imports`, which may have changed a setting."""
        if self._context and self._flags:
            self._flags.apply(self._context.flags)
        if self._context:
            self._loggers.apply(self._context.loggers, only_changes=not after_imports)
        if self._context and "multiprocessing" in self._libraries:
            sys.modules["multiprocessing"].current_process().authkey = self._context.authkey
        if self._context and "jax" in self._libraries:
            for name, value in self._context.jax_settings.items():
                sys.modules["jax"].config.update(name, value)
        if self._context and "torch" in self._libraries:
            torch_worker.apply_settings(self._context.torch_settings)
