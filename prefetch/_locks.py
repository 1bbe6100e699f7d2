"""A lock for the layers below the runtime, which guard shared state but start no thread."""

from threading import Lock

__all__ = ["Lock"]
