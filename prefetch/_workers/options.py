"""What a stage's workers are, and how far they read ahead."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from prefetch import _checks
from prefetch._batch.tree import size_of
from prefetch._cores import usable_cores
from prefetch._runtime.channel import Channel
from prefetch._runtime.meter import Meter
from prefetch._runtime.scope import Scope
from prefetch._runtime.threads import Wakeup
from prefetch._runtime.traits import Execution
from prefetch._workers import sizing
from prefetch._workers.tasks import EpochOptions, Future, Work

WorkerCount = int | Literal["auto"]

_MOST_BYTES = 2**29
_MOST_NODES = 1024
_MOST_IN_LIST = 32


class LookAhead:
    """Beyond the size that it began with, it grows only as far as 512 MB of inputs and results.

    Args:
        bursts: Whether to refill the channel by halves, rather than one task at a time.
    """

    def __init__(self, channel: Channel[Any], meter: Meter, bursts: bool) -> None:
        self._channel = channel
        self._meter = meter
        self._bursts = bursts
        self._least = channel.size
        self._wanted = channel.size
        self._input_bytes = 0
        self._result_bytes: int | None = None
        self._resize()

    @property
    def size(self) -> int:
        return self._channel.size

    def want(self, size: int) -> None:
        self._wanted = size
        self._resize()

    def weigh_input(self, data: object) -> None:
        self._input_bytes = max(self._input_bytes, size_of(data, _MOST_NODES, _MOST_IN_LIST))
        self._resize()

    def weigh_result(self, result: object) -> None:
        weight = size_of(result, _MOST_NODES, _MOST_IN_LIST)
        self._result_bytes = max(self._result_bytes or 1, weight)
        self._resize()

    def _resize(self) -> None:
        size = self._least
        if self._result_bytes is not None:
            most = _MOST_BYTES // (self._input_bytes + self._result_bytes)
            size = max(size, min(self._wanted, most))
        self._channel.resize(size, max(1, size // 2) if self._bursts else 1)
        self._meter.buffer = size


class Pass(NamedTuple):
    """One pass of a stage, as its workers see it."""

    scope: Scope
    work: Work
    options: EpochOptions
    look_ahead: LookAhead


class Workers(abc.ABC):
    """Whatever does the tasks of one pass. It ends when its scope is cancelled.

    Attributes:
        finished: Rings when a future has its result, or there is a failure.
        failure: An error that is no one task's, after which no task need finish.
    """

    def __init__(self, this_pass: Pass) -> None:
        self.finished = Wakeup("item")
        self.failure: BaseException | None = None
        self._scope, self._work, self._options, self._look_ahead = this_pass
        self._name = f"prefetch: {self._scope.meter.name}"
        self._count = self._scope.meter.workers
        self._started = Wakeup("work")

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def submit(self, task: Any) -> Future: ...

    def wait(self, wakeup: Wakeup) -> None:
        """Raises, rather than sleep, if the pass has been cancelled or has failed."""
        self._scope.check()
        if self.failure is not None:
            raise self.failure
        wakeup.wait()

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        self._wake()

    def _wake(self) -> None:
        self._started.ring()
        self.finished.ring()


class Processes(abc.ABC):
    """A pipeline's pool of worker processes, which lasts from pass to pass.

    Attributes:
        persistent: Whether the processes themselves do.
        is_default: Whether the user left the choice to us, so that one thread may stand in.
        is_abandoned: Whether that has happened.
        messages: All that have been sent, since each new copy of the work must get them too.
        tokens: The classes that the work has brought, and that a message must not overwrite.
    """

    persistent = False
    is_default = False
    is_abandoned = False
    messages: list[Any]
    tokens: frozenset[int] = frozenset()

    @abc.abstractmethod
    def send(self, message: object) -> bool:
        """False if the pool has been abandoned, so that the message is for this process."""

    @abc.abstractmethod
    def for_pass(self, this_pass: Pass) -> Workers: ...

    def abandon(self, receive: Callable[[Any], object]) -> None:
        """Ends the processes for good, and gives `receive` the messages that they were to get."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class WorkerOptions:
    """They belong to a pipeline.

    Attributes:
        argument: The name of the one that gave `count`.
        count: How many workers its first pass begins with.
        pool: None for threads.
    """

    argument: str
    count: int
    is_auto: bool = False
    pool: Processes | None = None
    learned: sizing.LearnedSize = dataclasses.field(default_factory=sizing.LearnedSize)

    @classmethod
    def checked(cls, argument: str, count: WorkerCount, pool: Processes | None) -> "WorkerOptions":
        if not isinstance(count, str):
            least = 0 if pool is None else 1
            return cls(argument, max(_checks.workers(argument, count), least), False, pool)
        if count != "auto":
            raise TypeError(f'{argument} must be an integer or "auto", not {count!r}.')
        return cls(argument, sizing.FIRST if pool is None else usable_cores(), True, pool)

    @property
    def processes(self) -> bool:
        return self.pool is not None

    @property
    def sizes_itself(self) -> bool:
        """Processes take too long to start for their number to change as they run."""
        return self.is_auto and not self.processes

    @property
    def may_read_further(self) -> bool:
        """Whether their read-ahead can grow as they run."""
        return self.is_auto or self.processes

    @property
    def messages(self) -> list[Any]:
        """Those that processes have been sent."""
        return [] if self.pool is None else self.pool.messages

    def execution(self, ahead: int) -> Execution:
        return Execution(
            ahead, self.count, self.argument, processes=self.processes, auto=self.is_auto
        )
