"""What a stage's workers are."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol

from prefetch import _checks
from prefetch._cores import usable_cores
from prefetch._runtime.scope import Scope
from prefetch._runtime.traits import Execution
from prefetch._runtime.wakeup import Wakeup
from prefetch._workers import sizing
from prefetch._workers.look_ahead import LookAhead
from prefetch._workers.tasks import Future, PassOptions, Work

WorkerCount = int | Literal["auto"]


class Workers(Protocol):
    """Whatever does the tasks of one pass. It ends when its scope is cancelled.

    Attributes:
        finished: Rings when a future has its result, or there is a failure.
        failure: An error that is no one task's, after which no task need finish.
    """

    finished: Wakeup
    failure: BaseException | None

    def start(self) -> None: ...

    def submit(self, task: Any) -> Future: ...


class Processes(Protocol):
    """A pipeline's worker processes, which last from pass to pass.

    Attributes:
        is_default: Whether the user left the choice to us, so that one thread may stand in.
        is_abandoned: Whether that has happened.
    """

    is_default: bool
    is_abandoned: bool
    messages: list[Any]

    def send(self, message: object) -> bool: ...

    def abandon(self, receive: Callable[[Any], object]) -> None: ...

    def for_pass(
        self, scope: Scope, work: Work, pass_options: PassOptions, look_ahead: LookAhead
    ) -> Workers: ...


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
