"""What a stage asks of its workers. All of it is plain data, so that it can go to a process."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from prefetch._interpreter import clear_our_frames
from prefetch._memory.memory import Memory


class Seeder(Protocol):
    """Seeds the global generators of a worker process."""

    def __call__(self, key: int) -> None: ...

    def spare_those_changed_by(self, fn: Callable[[], object]) -> None: ...

    def spared_states(self) -> dict[str, object]: ...


class Failure(NamedTuple):
    """Stands for the result of a call that raised."""

    error: BaseException


class Task(NamedTuple):
    """One result to make, from `parts` pieces that different workers may make.

    A task for one `worker` in particular needs processes.
    """

    data: Any
    parts: int = 1
    worker: int | None = None


class PassOptions(NamedTuple):
    """How one pass uses its workers.

    Attributes:
        key: What the draws of a process that is starting depend on.
        max_errors: How many dead processes to replace.
        single_items: Whether tasks are items, which are best moved in bursts, and not batches.
        dataset_epoch: Gives the epoch that a persistent copy is to be put in, or None.
    """

    key: tuple[object, ...]
    max_errors: int
    single_items: bool
    dataset_epoch: Callable[[], object] | None = None


class Job:
    """A task that has been submitted."""

    def __init__(self) -> None:
        self.outcome: list[Any] = []  # Its one entry comes last of all.
        self.times: list[tuple[float, float]] = []  # Each worker's, in all and on a core.


class Work(abc.ABC):
    """How to do the tasks of one pass. It holds the user's dataset or function.

    Threads share it, and each process has a copy. Only processes use the attributes, and the
    methods from `use_seeder` on.

    Attributes:
        dataset: What torch's `get_worker_info` shows, if it is to show anything.
        shareable: Whether pieces may be joined in another process than made them. Not if the
            user's code does it, which may keep them, or rely on what making them has left behind.
        replaceable: Whether a new copy could go on where a dead worker's has stopped.
    """

    dataset: Any = None
    shareable = False
    replaceable = True

    @property
    @abc.abstractmethod
    def subject(self) -> object:
        """The user's object that two passes must not be inside at once."""

    def start(self, worker: int) -> None:
        """Runs on each worker, before its first task."""
        return

    @abc.abstractmethod
    def run(self, data: Any, part: int) -> object:
        """Makes one piece."""

    def join(self, data: Any, results: list[Any], memory: Memory) -> object:
        """Makes the result from the pieces, among which is a `Failure` for each that raised."""
        return results[0]

    def use_seeder(self, seeder: Seeder) -> None:
        """Gives a new copy what seeds its process's global generators from a 64-bit key."""
        return

    @abc.abstractmethod
    def describe(self, data: Any, part: int | None) -> str:
        """Names a piece, or with None the join, for an error."""

    def split(self, data: Any) -> Task | None:
        """The same task in smaller pieces, to find out which of them ends its worker."""
        return None

    def catch_up(self, dataset_epoch: object) -> None:
        """Runs on each persistent copy as a pass starts."""
        return

    def receive(self, message: object) -> None:
        """Takes a message for this copy."""
        raise NotImplementedError

    def end(self) -> None:
        """Runs on each copy as a pass ends."""
        return


def attempt(
    fn: Callable[..., object], *args: object, catch: type[BaseException] = Exception
) -> Any:
    try:
        return fn(*args)
    except catch as error:
        clear_our_frames(error.__traceback__)  # They may hold it, and nobody may come for it.
        return Failure(error)
