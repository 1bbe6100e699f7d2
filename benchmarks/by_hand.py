"""The least that can pass items from one thread to another."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

_END = object()


def on_thread(items: Iterable[Any], size: int = 2) -> Iterator[Any]:
    """Two bare queues, with no position and no counters. An error only ends the items early."""
    full: queue.SimpleQueue[Any] = queue.SimpleQueue()
    free: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def produce() -> None:
        try:
            for item in items:
                full.put(item)
                if not free.get():
                    return
        finally:
            full.put(_END)

    for _ in range(size - 1):
        free.put(True)
    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        while True:
            item = full.get()
            if item is _END:
                return
            free.put(True)
            yield item
    finally:
        free.put(False)
        thread.join()
