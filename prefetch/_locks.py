"""A lock for the layers below the runtime, which guard shared state but start no thread."""

from threading import Lock, get_ident

__all__ = ["Lock", "get_ident"]
