"""Counts the cores that this process may use."""

import contextlib
import math
import os
import pathlib
from collections.abc import Iterator

_OWN_GROUPS = pathlib.Path("/proc/self/cgroup")
_GROUPS = pathlib.Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """In cores, rounded up: that of this process's control group, and of each one above it."""
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 1 has a tree for each controller, and two files.
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            group = pathlib.Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                files = [_GROUPS / controllers / folder / name for name in names]
                with contextlib.suppress(OSError, ValueError):  # It has none, or "max".
                    text = " ".join(file.read_text() for file in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)
