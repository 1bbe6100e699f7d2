"""Pins host memory, so that a device can read it at the speed of its bus.

`dma_map` and `dma_unmap` are the only undocumented names of JAX that the package uses.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

from absl import logging

_VARIABLE = "PREFETCH_PIN"

_reported: set[object] = set()


def client_of(device: Any) -> Any:
    return device.client


def accelerator_in(devices: Iterable[Any]) -> Any | None:
    return next((device for device in devices if client_of(device).platform != "cpu"), None)


def device_to_pin_for(devices: Iterable[Any]) -> Any | None:
    """The first accelerator. None if there is none, or pinning is turned off."""
    setting = os.environ.get(_VARIABLE) or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"{_VARIABLE} is {setting!r}. Set it to 0 to turn pinning off, or to 1.")
    return accelerator_in(devices) if setting == "1" else None


def pin(device: Any, address: int, size: int) -> Callable[[], None] | None:
    """Pins whole pages for `device`, and returns what unpins them. None if that cannot be done."""
    client = client_of(device)
    try:
        client.dma_map(address, size)
    except Exception as error:
        _report(client, error)
        return None

    def unpin() -> None:
        with contextlib.suppress(Exception):  # The client may have shut down.
            client.dma_unmap(address)

    return unpin


def _report(client: object, error: Exception) -> None:
    if client in _reported:
        return
    _reported.add(client)
    has_no_pinning = isinstance(error, AttributeError) or "UNIMPLEMENTED" in str(error)
    log = logging.debug if has_no_pinning else logging.warning
    log("prefetch: host memory could not be pinned, so transfers may be slower: %r", error)
