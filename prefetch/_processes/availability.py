"""The way in to worker processes, whose other modules need the extra and a POSIX system."""

import importlib.util
import os

from prefetch._workers.options import WorkerCount, WorkerOptions


def choose_workers(
    argument: str, count: WorkerCount, processes: bool, persistent: bool = False
) -> WorkerOptions:
    """Checks the user's arguments. `argument` is the name of the one that gave `count`."""
    if not isinstance(processes, bool):
        raise TypeError(
            f"processes must be True or False, not {processes!r}. {argument} says how many."
        )
    if not processes:
        return WorkerOptions.checked(argument, count, None)
    _check_processes_can_run()
    from prefetch._processes.process_pool import ProcessPool

    return WorkerOptions.checked(argument, count, ProcessPool(persistent))


def _check_processes_can_run() -> None:
    if os.name != "posix":
        raise NotImplementedError("processes=True needs Linux or macOS. Use threads, or WSL.")
    if importlib.util.find_spec("cloudpickle") is None:
        raise ModuleNotFoundError(
            "processes=True needs the extra `processes`. Run: pip install cloudpickle",
            name="cloudpickle",
        )
