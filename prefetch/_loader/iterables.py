"""`max_errors` for the errors that an iterable dataset itself raises."""

import types
from collections.abc import Iterator
from typing import Any

from prefetch._errors import add_note
from prefetch._workers.tasks import Failure


def with_failures(records: Iterator[Any]) -> Iterator[Any]:
    """`records`, with a `Failure` for each error that they can go on after."""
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
        yield record
