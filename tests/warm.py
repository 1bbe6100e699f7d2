"""One set of worker processes for the hundreds of pipelines that the contract tests build."""

import atexit
import concurrent.futures
import functools
import multiprocessing
from unittest import mock

from prefetch._processes.parent import process_pool

_POOL = process_pool.ProcessPool()


def on_processes(make, *args, **options):
    with mock.patch.object(process_pool, "ProcessPool", lambda *_: _POOL):
        return make(*args, **options, processes=True)


def new_executor(workers):
    return concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


@functools.cache
def executor():
    pool = new_executor(2)
    atexit.register(pool.shutdown)
    return pool
