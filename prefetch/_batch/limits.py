"""Refuses a size that the machine cannot hold, before anything of that size is made."""

import functools
import os
import sys

_ALWAYS_FITS = 2**28
_PER_FILLER = 128  # Bytes in the lists and indices that lead to a row.


def check_fits(what: str, nbytes: int, remedy: str = "Use a smaller size.") -> None:
    if nbytes > _ALWAYS_FITS and nbytes > _most_bytes():
        raise ValueError(
            f"{what} would take {nbytes // 2**30:,} GiB or more, and there are only "
            f"{_most_bytes() / 2**30:,.1f} GiB of memory. {remedy}"
        )


def check_pad_last(size: int) -> None:
    check_fits(
        f"Filling a batch to {size} examples, for pad_last,",
        size * _PER_FILLER,
        "Use a smaller batch size, or leave out pad_last.",
    )


@functools.cache
def _most_bytes() -> int:
    if sys.platform == "win32":
        return 2**44
    import resource

    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed, _ = resource.getrlimit(resource.RLIMIT_AS)
    return physical if allowed == resource.RLIM_INFINITY else min(physical, allowed)
