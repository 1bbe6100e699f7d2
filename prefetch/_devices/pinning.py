"""Pins host memory, so that a device can read it at the speed of its bus.

`dma_map` and `dma_unmap` are the only undocumented names of JAX that the package uses.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from absl import logging

_reported: set[object] = set()


def client_of(device: Any) -> Any:
    return device.client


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
