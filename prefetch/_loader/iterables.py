"""`max_errors` for the errors that an iterable dataset itself raises."""

import types
from collections.abc import Iterator
from typing import Any

from prefetch._errors import add_note
from prefetch._runtime.scope import Scope
from prefetch._runtime.workers.tasks import Failure
from prefetch._stages import origin


def tolerant(scope: Scope, dataset: Any) -> Iterator[Any]:
    """The records of `dataset`, with a `Failure` for each error that it can go on after."""
    records = origin.iterate(dataset)
    has_just_failed = False
    while True:
        try:
            record = next(records)
        except StopIteration:
            break
        except Exception as error:
            if isinstance(records, types.GeneratorType):
                add_note(
                    error,
                    "max_errors cannot skip this: a generator ends when it raises, so the rest of "
                    "the data would be lost. Catch the error inside it, or do the work that can "
                    "fail in `transform`.",
                )
                raise
            record = Failure(error)
        has_just_failed = type(record) is Failure
        yield record
    if has_just_failed:
        scope.run.warn_once(
            "cut short",
            f"{scope.meter.name} ended straight after an error. Unless that was its last record, "
            "the rest of the data is lost. Do the work that can fail in `transform`.",
        )
