"""The parent's settings, which a fork would have inherited, and how a worker takes them over."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from prefetch._processes.wire import absl_flags, internals, jax_counts, logs
from prefetch._processes.wire.modules import after_import

_ANYWHERE = ("jax", "torch", "PIL", "csv", "absl")
_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)


class Settings(NamedTuple):
    """They hold the key of `multiprocessing.Manager`, a secret, so go only through a socket."""

    directory: str
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    by_library: dict[str, Any]
    loggers: logs.Loggers | None


def capture(environment: dict[str, str]) -> Settings:
    """This thread's, as they are now."""
    directory = ""
    with contextlib.suppress(OSError):  # It has been deleted.
        directory = os.getcwd()
    by_library = {}
    for name, (get, _) in _LIBRARIES.items():
        with contextlib.suppress(KeyError, AttributeError):  # It is not imported, or not yet whole.
            by_library[name] = get(sys.modules[name])
    path = [entry for entry in sys.path if isinstance(entry, str)]
    argv = list(map(str, sys.argv))
    return Settings(directory, path, argv, environment, by_library, logs.settings())


def for_another_machine() -> Settings:
    """Only those that change what a library computes. The process there is not ours to run."""
    here = capture({}).by_library
    shared = {name: x for name, x in here.items() if name.startswith(_ANYWHERE)}
    return Settings("", [], [], {}, shared, None)


class Mirror:
    """Makes a worker like its parent. It imports no library: each is set up if it comes."""

    def __init__(self, send_log: Callable[[logs.Logged], None]) -> None:
        self._settings = Settings("", [], [], {}, {}, None)
        self._worker_info: dict[str, Any] | None = None
        self._applied: dict[str, Any] = {}  # For each library that has been imported.
        self._loggers = logs.Mirror(send_log)
        after_import("absl.logging", self.apply)
        for name in _LIBRARIES:
            after_import(name, partial(self._adopt, name))

    def enter(self, settings: Settings) -> None:
        for name in self._settings.environment.keys() - settings.environment.keys():
            os.environ.pop(name, None)
        self._settings = settings
        with contextlib.suppress(OSError):
            os.chdir(settings.directory)
        sys.path[:] = settings.path or sys.path
        sys.argv[:] = settings.argv or sys.argv
        importlib.invalidate_caches()  # A folder on the path may be new.
        os.environ.update(settings.environment.items() - os.environ.items())
        self.apply()

    def identify(self, worker_info: dict[str, Any] | None) -> None:
        """Sets the fields of what torch's `get_worker_info` returns."""
        self._worker_info = worker_info
        if "torch" in self._applied:
            internals.set_torch_worker_info(worker_info)

    def apply(self, *, after_imports: bool = False) -> None:
        """Only what the parent has changed, so that what `worker_init_fn` sets can last.

        It is all set again `after_imports`, which may have changed a setting.
        """
        for name, value in self._settings.by_library.items():
            if name in self._applied and (after_imports or value != self._applied[name]):
                self._applied[name] = value
                _LIBRARIES[name][1](sys.modules[name], value)
        if self._settings.loggers:
            self._loggers.apply(self._settings.loggers, only_changes=not after_imports)

    def _adopt(self, library: str) -> None:
        self._applied[library] = NotImplemented
        if library == "jax":
            jax_counts.patch(sys.modules["jax"])
        if library == "torch":
            internals.prepare_torch()
            internals.set_torch_worker_info(self._worker_info)
        self.apply()


def _get_jax(jax: Any) -> object:
    return {name: getattr(jax.config, name) for name in _JAX_OPTIONS}, jax_counts.if_known()


def _set_jax(jax: Any, value: Any) -> None:
    options, counts = value
    for name, option in options.items():
        jax.config.update(name, option)
    jax_counts.adopt(counts)


def _get_filters(_: object) -> object:
    return [(*x[:2], _full_name(x[2]), *x[3:]) for x in internals.warning_filters()]


def _set_filters(_: object, filters: Any) -> None:
    warnings.resetwarnings()
    by_name = [(*each[:2], _CategoryByName(each[2], (Warning,), {}), *each[3:]) for each in filters]
    warnings.filters.extend(by_name)  # type: ignore[attr-defined]


class _CategoryByName(type):
    """Stands for a class of warnings, whose library the worker may never need to import."""

    def __subclasscheck__(cls, category: type) -> bool:
        return cls.__name__ in map(_full_name, category.__mro__)


def _full_name(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__name__}"


Accessors = tuple[Callable[[Any], Any], Callable[[Any, Any], object]]


def _variable(name: str) -> Accessors:
    return lambda module: getattr(module, name), lambda module, x: setattr(module, name, x)


def _functions(getter: str, setter: str) -> Accessors:
    return lambda module: getattr(module, getter)(), lambda module, x: getattr(module, setter)(x)


_LIBRARIES: dict[str, Accessors] = {
    "absl.flags": (absl_flags.capture, absl_flags.apply),
    "jax": (_get_jax, _set_jax),
    "torch": (
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "multiprocessing": (
        lambda module: bytes(module.current_process().authkey),
        lambda module, key: setattr(module.current_process(), "authkey", key),
    ),
    "warnings": (_get_filters, _set_filters),
    "PIL.Image": _variable("MAX_IMAGE_PIXELS"),
    "PIL.ImageFile": _variable("LOAD_TRUNCATED_IMAGES"),
    "socket": _functions("getdefaulttimeout", "setdefaulttimeout"),
    "csv": _functions("field_size_limit", "field_size_limit"),
    "sys": _functions("getrecursionlimit", "setrecursionlimit"),
}
