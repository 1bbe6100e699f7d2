"""Carries context variables and JAX's thread-local settings to other threads."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")

# Not `transfer_guard`: it is meant for the step, and our threads exist to transfer.
_NAMES = (
    "default_device",
    "enable_x64",
    "default_prng_impl",
    "threefry_partitionable",
    "legacy_prng_key",
    "default_matmul_precision",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
)


class Settings:
    """The context of the thread that makes it, at that moment."""

    def __init__(self) -> None:
        self.variables = contextvars.copy_context()
        self._values = _current()

    def differences(self) -> dict[str, Any]:
        """JAX's saved settings that do not hold on this thread."""
        now = _current()
        return {
            name: value for name, value in self._values.items() if now.get(name, value) != value
        }

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        """Calls `fn` under JAX's saved settings."""
        with contextlib.ExitStack() as stack:
            for name, value in self.differences().items():
                stack.enter_context(getattr(jax, name)(value))
            return fn(*args)


def _current() -> dict[str, Any]:
    """Each setting's value, by the name of its context manager."""
    values = {name: getattr(jax.config, f"jax_{name}") for name in _NAMES if hasattr(jax, name)}
    with contextlib.suppress(ValueError):  # There is no mesh to read inside `jit`.
        values["set_mesh"] = jax.sharding.get_mesh()
    return values
