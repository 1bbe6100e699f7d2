"""Has JAX give its parent's counts of hosts and devices in a worker, which has neither."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Set
from typing import Any

# The old name of each count of hosts, and its new one.
_HOSTS = {"host_id": "process_index", "host_count": "process_count", "host_ids": "process_indices"}
_COUNTS = (*_HOSTS.values(), "device_count", "local_device_count")
PATCHED = frozenset({*_COUNTS, *_HOSTS, "devices"})
_USERS = PATCHED | {"local_devices", "shard", "Hosts"}

_answers: dict[str, Any] = {}


def are_used(code: Any, names: Set[str]) -> bool:
    """Whether this function or class needs them, or else the code with these names."""
    libraries = {"jax", "prefetch"}
    if str(getattr(code, "__module__", "")).partition(".")[0] in libraries:
        return getattr(code, "__name__", "") in _USERS
    return bool(names & libraries and names & _USERS)


def of_parent() -> dict[str, Any]:
    """Starts JAX's backend."""
    return {name: getattr(sys.modules["jax"], name)() for name in _COUNTS}


def if_known() -> dict[str, Any]:
    """Starts no backend, which would take the GPU and forbid `jax.distributed.initialize`."""
    bridge = importlib.import_module("jax._src.xla_bridge")  # JAX has no public way to tell.
    return of_parent() if bridge.backends_are_initialized() else {}


def adopt(answers: dict[str, Any]) -> None:
    _answers.update(answers)
    if _answers and "jax" in sys.modules:
        with contextlib.suppress(RuntimeError):  # The worker's backend has started.
            sys.modules["jax"].config.update("jax_num_cpu_devices", _answers["local_device_count"])


def patch(jax: Any) -> None:
    """In a worker, once JAX has been imported."""
    for name in {*_COUNTS, *_HOSTS} & vars(jax).keys():
        setattr(jax, name, _answering(_HOSTS.get(name, name), getattr(jax, name)))
    devices = jax.devices

    @functools.wraps(devices, ("__name__", "__doc__"))
    def as_many_as_the_parents(backend: object = None) -> Any:
        return devices(backend) * (1 if backend else _answers.get("process_count", 1))

    jax.devices = as_many_as_the_parents
    adopt({})


def _answering(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, ("__name__", "__doc__"))
    def answer(backend: object = None) -> Any:
        if backend is not None and "device" in name:
            return original(backend)
        if name not in _answers:
            raise RuntimeError(
                f"A worker process cannot answer jax.{name}(), since your program had not yet "
                "looked for its hosts and devices. Call jax.devices() before you iterate."
            )
        return _answers[name]

    return answer
