"""What a stage's workers are, and what they remember from one pass to the next."""

import importlib.util
import os
from typing import Any, Literal

from prefetch import _checks
from prefetch._batch.memory import usable_cores
from prefetch._core.traits import Execution
from prefetch._runtime.workers import sizing

WorkerCount = int | Literal["auto"]


class Staff:
    """It belongs to a recipe.

    Args:
        option: The name of the argument that gave `count`.
        persistent: Whether processes keep their copies of the work between passes.

    Attributes:
        count: How many workers a pass begins with.
        sizes_itself: Whether that changes as it runs. Processes take too long to start for that.
        home: For processes, where they live.
    """

    def __init__(
        self, option: str, count: WorkerCount, processes: bool = False, persistent: bool = False
    ) -> None:
        if not isinstance(processes, bool):
            raise TypeError(
                f"processes must be True or False, not {processes!r}. {option} says how many."
            )
        self.option = option
        self.processes = processes
        self.is_auto = isinstance(count, str)
        if self.is_auto and count != "auto":
            raise TypeError(f'{option} must be an integer or "auto", not {count!r}.')
        self.sizes_itself = self.is_auto and not processes
        if self.is_auto:
            self.count = usable_cores() if processes else sizing.FIRST
        else:
            self.count = max(_checks.workers(option, count), int(processes))
        self.home = None
        if processes:
            _check_processes_can_run()
            from prefetch._runtime.workers.processes.group import Home  # It needs the extra.

            self.home = Home(persistent)

    @property
    def messages(self) -> list[Any]:
        """Those that processes have been sent."""
        return [] if self.home is None else self.home.messages

    def execution(self, ahead: int) -> Execution:
        return Execution(
            ahead, self.count, self.option, processes=self.processes, auto=self.is_auto
        )


def _check_processes_can_run() -> None:
    if os.name != "posix":
        raise NotImplementedError("processes=True needs Linux or macOS. Use threads, or WSL.")
    if importlib.util.find_spec("cloudpickle") is None:
        raise ModuleNotFoundError(
            "processes=True needs the extra `processes`. Run: pip install cloudpickle",
            name="cloudpickle",
        )
