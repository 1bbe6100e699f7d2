"""What a stage asks of its workers. All of it is plain data, so that it can go to a process."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from prefetch._batch.memory import Memory


class Failure(NamedTuple):
    """Stands for the result of a call that raised."""

    error: BaseException


class Task(NamedTuple):
    """One result to make, from `parts` pieces that different workers may make."""

    data: Any
    parts: int = 1


class Work(Protocol):
    """How to do the tasks of one pass. It holds the user's dataset or function."""

    @property
    def subject(self) -> object:
        """The user's object that two passes must not be inside at once."""

    def start(self, worker: int) -> None:
        """Runs on each worker, before its first task."""

    def run(self, data: Any, part: int) -> object:
        """Makes one piece."""

    def join(self, data: Any, results: list[Any], memory: Memory) -> object:
        """Makes the result from the pieces, among which is a `Failure` for each that raised."""

    def key(self, data: Any, part: int | None) -> tuple[object, ...]:
        """What the random draws of a piece, or with None of the join, may depend on."""

    def describe(self, data: Any, part: int) -> str:
        """Names a piece, for an error."""


def attempt(
    fn: Callable[..., object], *args: object, catch: type[BaseException] = Exception
) -> Any:
    try:
        return fn(*args)
    except catch as error:
        return Failure(error)
