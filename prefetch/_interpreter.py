"""What the package asks of the interpreter itself, and why."""

import sys
from typing import Any


def is_shared(box: list[Any]) -> bool:
    """Whether anything but `box` refers to what is in it.

    Counts of references differ between versions of Python, so this compares with a known one.
    """
    alone = [object()]
    return sys.getrefcount(box[0]) > sys.getrefcount(alone[0])
