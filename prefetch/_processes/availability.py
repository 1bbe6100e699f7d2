"""Chooses threads, processes or an executor. Worker processes need a POSIX system."""

import os
from concurrent.futures import Executor

from prefetch._workers.options import WorkerCount, WorkerOptions
from prefetch._workers.ordered_map import warn_of_one_thread

_NEEDS_POSIX = "Worker processes need Linux, macOS or WSL."


def choose_workers(
    argument: str,
    count: WorkerCount,
    processes: bool,
    persistent: bool = False,
    is_default: bool = False,
    executor: Executor | None = None,
) -> WorkerOptions:
    """Checks the user's arguments.

    Args:
        argument: The name of the one that gave `count`.
        is_default: Whether we chose processes, not the user. Then one thread may stand in.
        executor: Takes the place of threads and of processes.
    """
    if not isinstance(processes, bool):
        raise TypeError(
            f"processes must be True or False, not {processes!r}. {argument} says how many."
        )
    if executor is not None:
        from prefetch._processes.parent.executor import ExecutorPool

        return WorkerOptions.checked(argument, count, ExecutorPool(executor))
    threads = WorkerOptions.checked(argument, count, None)
    if not processes or (is_default and not threads.count):
        return threads
    if os.name == "posix":
        from prefetch._processes.parent.process_pool import ProcessPool

        return WorkerOptions.checked(argument, count, ProcessPool(persistent, is_default))
    if not is_default:
        raise NotImplementedError(f"{_NEEDS_POSIX} Pass processes=False.")
    if threads.count > 1:
        warn_of_one_thread(_NEEDS_POSIX)
    return WorkerOptions(argument, 1)
