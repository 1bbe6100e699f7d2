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
    """In cores, rounded up."""
    for folder, is_v1 in cgroups("cpu"):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # It has none, or "max".
            text = " ".join((folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def cgroups(controller: str) -> Iterator[tuple[pathlib.Path, bool]]:
    """The folders of this process's control group and those above it, and if each is version 1."""
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 1 has a tree for each controller.
            if not controllers or controller in controllers.split(","):
                group = pathlib.Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    yield _GROUPS / controllers / folder, bool(controllers)
