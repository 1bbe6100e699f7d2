"""Warnings about iterable datasets whose records may be lost or repeated."""

import warnings
from collections.abc import Iterator
from typing import Any

from prefetch._interop import iterating
from prefetch._loader.iterables import with_failures
from prefetch._runtime.scope import Scope
from prefetch._workers.tasks import Failure


def tolerant(scope: Scope, dataset: Any) -> Iterator[Any]:
    has_just_failed = False
    for record in with_failures(iterating.iterate(dataset)):
        has_just_failed = type(record) is Failure
        yield record
    if has_just_failed:
        warn_of_lost_records(scope)


def warn_of_lost_records(scope: Scope) -> None:
    scope.run.warn_once(
        "cut short",
        f"{scope.meter.name} ended straight after an error. Unless that was its last record, "
        "the rest of the data is lost. Do the work that can fail in `transform`.",
    )


def warn_of_one_reader() -> None:
    warnings.warn(
        "This iterable dataset is read once, not by every worker. If worker_init_fn gives each "
        "worker a part of it, only one part is read. Then make it a torch IterableDataset and "
        "pass processes=True, or pass num_workers=1.",
        RuntimeWarning,
        stacklevel=4,
    )


def warn_of_duplicates(scope: Scope) -> None:
    scope.run.warn_once(
        "duplicates",
        f"All {scope.meter.workers} workers of {scope.meter.name} begin with the same items. Each "
        "reads its own copy of an iterable dataset, as in torch, so every item may come that many "
        "times. Split the data in __iter__ by torch's get_worker_info(), or use threads.",
    )


def warn_of_inexact_resume(scope: Scope, generators: tuple[str, ...]) -> None:
    scope.run.warn_once(
        "inexact resume",
        f"Resuming {scope.meter.name} may lose and repeat items in this epoch. It draws from "
        f"{' and '.join(generators)}, which worker_init_fn has set, so in persistent workers the "
        "draws run on from earlier epochs. Pass persistent_workers=False, or leave the seeding to "
        "the loader.",
    )
