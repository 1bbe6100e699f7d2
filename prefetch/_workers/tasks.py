"""What a stage asks of its workers.

A task is plain data, such as an item or the indices of a batch. `Work` says how to turn a task into
a result, and a `Future` is where that result arrives.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from prefetch._interpreter import clear_our_frames
from prefetch._memory.memory import Memory

# Like `range`, over the parts of a task. Between two parts, it raises if the pass is cancelled.
Progress = Callable[[int], Iterable[int]]


class Seeder(Protocol):
    """Seeds the global RNGs of a worker process."""

    def __call__(self, key: int) -> None: ...

    def spare_those_changed_by(self, fn: Callable[[], object]) -> None: ...


class Unsendable(TypeError):
    """Worker processes cannot get a faithful copy of something. Its arguments: cause, remedy."""

    def __str__(self) -> str:
        return " ".join(self.args)


class Failure(NamedTuple):
    """Stands for the result of a call that raised."""

    error: BaseException


class EpochOptions(NamedTuple):
    """How one pass uses its workers.

    Attributes:
        key: Seeds the global RNGs of a process as it starts.
        max_errors: How many dead processes to replace.
        single_items: Whether tasks are items, which are best moved in bursts, and not batches.
        dataset_epoch: Gives the epoch that a persistent copy is to be put in, or None.
    """

    key: tuple[object, ...]
    max_errors: int
    single_items: bool
    dataset_epoch: Callable[[], object] | None = None


class Future:
    """A task that has been submitted.

    Attributes:
        result: Empty until the task is done. Its one entry is written last of all.
        times: Each worker's seconds on it, by the clock and on a core.
    """

    def __init__(self, task: Any, on_done: Callable[[], None]) -> None:
        self.task = task
        self.result: list[Any] = []
        self.times: list[tuple[float, float]] = []
        self._on_done = on_done

    def finish(self, result: object) -> None:
        self.task = None
        self.result.append(result)
        self._on_done()


class Parts(Protocol):
    """One task, split so that several threads can share it."""

    def __len__(self) -> int: ...

    def run(self, parts: Iterable[int]) -> None:
        """Does those parts. Each thread that shares the task calls it with parts of its own."""

    def join(self) -> object:
        """Makes the task's result, once every part is done."""


class Work:
    """How to do the tasks of one pass. It holds the user's dataset or function.

    Threads share it, and each process has a copy. Only processes use the attributes, and the
    methods from `use_seeder` on.

    Attributes:
        dataset: What torch's `get_worker_info` shows, if it is to show anything.
        replaceable: Whether a new copy could go on where a dead worker's has stopped.
    """

    dataset: Any = None
    replaceable = True

    @property
    def subject(self) -> object:
        """The user's object that two passes must not be inside at once."""
        raise NotImplementedError

    def start(self, worker: int) -> None:
        """Runs on each worker, before its first task."""

    def run(self, task: Any, memory: Memory, progress: Progress) -> object:
        """Does a whole task. The arrays of its result are best written to `memory`."""
        raise NotImplementedError

    def split(self, task: Any, memory: Memory) -> Parts | None:
        """The task as parts, if threads can share it."""
        return None

    def use_seeder(self, seeder: Seeder) -> None:
        """Gives a new copy the function that seeds its process's global RNGs from a 64-bit key."""

    def turn_of(self, task: Any, number: int) -> int | None:
        """Processes take turns by this. None lets any take the `number`-th task of the pass."""
        return None

    def describe(self, task: Any, part: int | None) -> str:
        """Names a part, or with None what follows the last part, for an error."""
        raise NotImplementedError

    def after_crash(self, task: Any, part: int, error: Exception) -> Any:
        """The task to run instead, since `part` ended its process. None fails it with `error`."""
        return None

    def catch_up(self, dataset_epoch: object) -> None:
        """Runs on each persistent copy as a pass starts."""

    def receive(self, message: object) -> None:
        """Takes a message for this copy."""
        raise NotImplementedError

    def end(self) -> None:
        """Runs on each copy as a pass ends."""


def attempt(
    fn: Callable[..., object], *args: object, catch: type[BaseException] = Exception
) -> Any:
    try:
        return fn(*args)
    except catch as error:
        clear_our_frames(error.__traceback__)  # They may be in a cycle with the error.
        return Failure(error)
